"""Growing a tree from guesses, and ranking its nodes."""
