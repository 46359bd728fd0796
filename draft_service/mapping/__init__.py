"""Between a draft model's vocabulary and that of a target with another tokenizer."""
