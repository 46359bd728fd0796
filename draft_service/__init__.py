"""The draft service: it guesses the target's next tokens."""

import draftwire  # noqa: F401  (keeps this package's released module paths importable)
