"""Quantized checkpoints and adapters, each read as the tensors that transformers would name."""
