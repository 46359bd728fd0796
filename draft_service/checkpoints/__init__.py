"""Reading the draft heads that people publish: a file for each format."""
