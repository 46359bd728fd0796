"""The orchestrator: it owns each request, and runs its rounds between a drafter and a target."""

import draftwire  # noqa: F401  (keeps this package's released module paths importable)
