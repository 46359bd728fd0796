"""The three real programs, on runners that sleep as long as an accelerator would work."""
