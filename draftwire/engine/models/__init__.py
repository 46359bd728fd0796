"""The model families, a file for each, and the decoder that any of them makes."""
