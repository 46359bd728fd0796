"""The runners for architectures that have no family here. Each sequence takes a forward call of its own."""
