"""What happened in one round, for the planner, the metrics and the trace."""

from dataclasses import dataclass

from draftwire.generation import Chunk
from draftwire.proposal import Budget, Proposal
from draftwire.verdict import Verdict


@dataclass(frozen=True)
class Round:
    request: str
    committed: int  # before the round, prompt included
    budget: Budget
    offered: Proposal  # by the drafter
    proposal: Proposal  # the part of it that was verified
    verdict: Verdict
    chunk: Chunk
    draft_ms: float  # waiting for the proposal
    draft_compute_ms: float  # the part of that which the drafter spent
    verify_ms: float

    @property
    def network_ms(self) -> float:
        """The time that neither service accounts for."""
        in_services = self.draft_compute_ms + self.verdict.queue_ms + self.verdict.compute_ms
        return max(self.draft_ms + self.verify_ms - in_services, 0.0)
