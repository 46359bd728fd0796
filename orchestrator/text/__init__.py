"""Between text and tokens: templates, the vocabulary, and stop strings."""
