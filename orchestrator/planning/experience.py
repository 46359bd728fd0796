"""What drafting has yielded and cost lately."""

from collections.abc import Sequence
from dataclasses import dataclass

from draftwire.proposal import Proposal
from draftwire.tree import ROOT

_OVERCONFIDENT = 0.8  # a drafter that keeps this much of its word is believed


@dataclass
class Experience:
    """Running means over rounds that had a proposal. Times are in plain rounds, unless they are named otherwise."""

    tokens: float = 2.5
    verify: float = 1.2
    wait: float = 0.3  # beyond the round trip to the drafter, so below 0 when drafting ahead hides that
    step_ms: float = 0.0  # of the drafter
    right: float = 1.0  # guesses in a round
    promised: float = 1.0  # the sum of the confidences of the guesses that were put to the test
    rounds: int = 3  # the first values count as this many
    nodes: float = 3.0  # verified
    # Had the target not waited: the tokens and the time from asking for one proposal to asking for the next.
    overlap_tokens: float = 1.0
    overlap_time: float = 1.0

    def speedup(self, round_trip: float) -> float:
        """Of waiting for each proposal."""
        return self.tokens / (self.verify + max(self.wait + round_trip, 0.0))

    @property
    def trust(self) -> float:
        """What each of the drafter's confidences must be scaled by."""
        return min(self.right / self.promised / _OVERCONFIDENT, 1.0)

    def next_weight(self, least: float) -> float:
        """Count one more round, and give its weight: the first few soon outweigh what was only assumed."""
        self.rounds += 1
        return max(1 / self.rounds, least)

    def update(self, weight: float, **observed: float) -> None:
        for name, value in observed.items():
            setattr(self, name, getattr(self, name) + weight * (value - getattr(self, name)))


def judge(offered: Proposal, tokens: Sequence[int]) -> dict[str, float]:
    """The guesses that were right, against the confidences of all that were put to the test."""
    path = offered.tree.follow(tokens)
    tested = {ROOT, *path[: len(tokens) - 1]}
    nodes = zip(offered.tree.parents, offered.confidences, strict=True)
    promised = sum(confidence for parent, confidence in nodes if parent in tested)
    return {"right": len(path), "promised": promised} if promised else {}
