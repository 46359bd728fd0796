"""Code completion: filling in the middle of a file."""
