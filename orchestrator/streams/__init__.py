"""One choice's streams to the two services."""
