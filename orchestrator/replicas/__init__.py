"""The targets and drafters behind an orchestrator: finding, judging and choosing them."""
