"""The orchestrator: it owns each request, and runs its rounds between a drafter and a target."""
