"""Stubs generated from protos/draftwire/v1 by `make stubs`."""
