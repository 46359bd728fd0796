"""The drafters: a file for each method."""
