"""Deciding what each round asks of the drafter and of the target."""
