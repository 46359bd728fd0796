"""Training a draft head on text that its target writes."""
