"""Where the time of a round went, for the metrics and the trace."""

import time
from dataclasses import dataclass

from draftwire.verification import PassResult


@dataclass(frozen=True)
class RoundTime:
    draft_ms: float  # from the last result until the proposals were sent, if the target waited for them
    verify_ms: float  # from then to this result
    drafter_ms: float  # the drafter's own time for those proposals
    target_ms: float
    drafted_ahead: bool

    @property
    def network_ms(self) -> float:
        """The time that neither service accounts for."""
        in_services = self.target_ms + (0.0 if self.drafted_ahead else self.drafter_ms)
        return max(self.draft_ms + self.verify_ms - in_services, 0.0)


class RoundClock:
    def __init__(self) -> None:
        self._last_result = time.monotonic()
        self._round = 0
        self._sent = self._drafter_ms = 0.0
        self._is_ahead = False

    def send(self, round: int, drafter_ms: float, is_ahead: bool) -> None:
        self._round, self._sent, self._drafter_ms, self._is_ahead = round, time.monotonic(), drafter_ms, is_ahead

    def end(self, result: PassResult) -> RoundTime:
        started, self._last_result = self._last_result, time.monotonic()
        elapsed_ms = 1e3 * (self._last_result - started)
        target_ms = elapsed_ms
        if timing := result.timing:
            # Passes that gave this loop nothing, such as those over a long prompt, are the target's time too.
            target_ms = max(timing.compute_ms, elapsed_ms - timing.idle_ms if result.cached_tokens else 0.0)
        if result.round != self._round or not self._sent:
            # Drafting ahead, the next round may have been sent before this one's result came.
            is_ahead = self._is_ahead and result.verified.trees.nodes > 0
            return RoundTime(0.0, elapsed_ms, self._drafter_ms * is_ahead, target_ms, is_ahead)
        draft_ms, self._sent = max(1e3 * (self._sent - started), 0.0), 0.0
        return RoundTime(draft_ms, elapsed_ms - draft_ms, self._drafter_ms, target_ms, self._is_ahead)
