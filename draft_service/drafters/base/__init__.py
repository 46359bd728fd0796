"""What the drafters have in common."""
