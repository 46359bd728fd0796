"""The draft service: it guesses the target's next tokens."""
