"""The draftwire command."""
