"""A model's files: the Hub, settings, checkpoints and tokenizers."""
