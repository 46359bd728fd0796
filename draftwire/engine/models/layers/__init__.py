"""What families are built of, and the operations that those parts are written in."""
