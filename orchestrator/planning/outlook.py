"""What drafting gains, for an operator to read."""

from dataclasses import dataclass

from orchestrator.round import Round

_KEPT = 1 - 1 / 300  # of the totals, in each round that is counted


@dataclass(frozen=True)
class Outlook:
    speedup: float | None = None  # over plain decoding, once there is something to go by
    resting: str = ""  # why rounds have no proposal, if they have none


class Tally:
    """The time that recent rounds took, at whatever load, against what their tokens would have taken plain."""

    def __init__(self) -> None:
        self._plain_ms = self._taken_ms = 0.0

    def add(self, round: Round, plain_ms: float) -> None:
        verdict = round.verdict
        if not verdict.prefill_rows:
            taken_ms = verdict.queue_ms + verdict.compute_ms if round.led else round.draft_ms + round.verify_ms
            self._taken_ms = _KEPT * self._taken_ms + taken_ms
            self._plain_ms = _KEPT * self._plain_ms + len(verdict.tokens) * plain_ms

    @property
    def speedup(self) -> float | None:
        return self._plain_ms / self._taken_ms if self._taken_ms else None
