"""What happened in one round, for the planner, the metrics and the trace."""

from dataclasses import dataclass

from draftwire.generation import Chunk
from draftwire.proposal import Ahead, Budget, Proposal
from draftwire.verdict import Verdict


@dataclass(frozen=True)
class Offer:
    """A drafter's reply."""

    proposal: Proposal
    latency_ms: float = 0.0  # from asking
    compute_ms: float = 0.0  # the part of that which the drafter spent
    prepared: bool = False  # it was drafted during the previous round's verification


@dataclass(frozen=True)
class Round:
    request: str
    committed: int  # before the round, prompt included
    budget: Budget
    offer: Offer | None  # if one came in time
    proposal: Proposal  # the part of it that was verified
    ahead: Ahead | None
    verdict: Verdict
    chunk: Chunk
    late: Offer | None  # one that has come since, for this round or an earlier one
    draft_ms: float  # waiting for the proposal
    verify_ms: float
    led: bool = False  # the target did not wait for this round

    @property
    def draft_compute_ms(self) -> float:
        return self.offer.compute_ms if self.offer else 0.0

    @property
    def network_ms(self) -> float:
        """The time that neither service accounts for."""
        in_services = self.draft_compute_ms + self.verdict.queue_ms + self.verdict.compute_ms
        return max(self.draft_ms + self.verify_ms - in_services, 0.0)
