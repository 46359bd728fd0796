"""llama.cpp's format: one file holds the config, the tokenizer and the tensors."""
