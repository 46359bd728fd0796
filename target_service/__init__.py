"""The target service: it runs the large model and verifies proposals."""
