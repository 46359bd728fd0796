"""llama.cpp's architectures: the family of each, its own keys, and what its converters changed or left unsaid."""
