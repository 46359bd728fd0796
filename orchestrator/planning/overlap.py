"""Whether the target should wait for proposals, work while they are made, or do without them.

That turns on things which no formula here could know, such as whether the two services share their cores. So each
mode is measured, the fastest is used, and the others are tried again for as long as that costs next to nothing.
"""

from collections.abc import Collection
from dataclasses import dataclass
from enum import Enum

_SETTLING_PASSES = 2  # after a change of mode, which still show the last one
_TRIAL_PASSES, _FEW_PASSES = 6, 2
_CLEAR_LOSS = 2.0  # passes
_MEMORY_PASSES = 150  # so that one hard stretch of text does not decide
_TRIAL_SHARE = 0.004  # of the time, that trials of one mode may lose
_LEAST_GAP = 48  # passes between two trials of a mode
_GAP_GROWTH = 4.0  # one trial rests on little, so the gap after it may grow by only this factor each time
_LONG_GAP = 400
_STALL = 3.0  # a pass counts as taking at most this many times as long as the one before it


class Mode(Enum):
    PLAIN = "plain"
    WAIT = "wait"  # the services take turns
    AHEAD = "ahead"  # the drafter works during each pass, on what will follow it


@dataclass
class _Record:
    plain_ms: float = 0.0  # that the tokens would have taken in plain passes
    taken_ms: float = 0.0
    next_trial: float = 0.0  # counted in passes
    longest_gap: float = _LEAST_GAP

    @property
    def speedup(self) -> float:
        return self.plain_ms / self.taken_ms if self.taken_ms else 0.0


class ModeChooser:
    """For one level of load."""

    def __init__(self, is_lone: bool) -> None:
        self.mode = Mode.PLAIN
        self.has_proposals = False  # some have come since the mode began
        self._records = {Mode.PLAIN: _Record(), Mode.WAIT: _Record(), Mode.AHEAD: _Record(next_trial=_LEAST_GAP)}
        if is_lone:  # the target has timed such plain passes at start-up, and waiting is seldom far behind
            self._records[Mode.PLAIN] = _Record(1.0, 1.0, next_trial=_LONG_GAP, longest_gap=_LONG_GAP)
            self._records[Mode.AHEAD].longest_gap = _LONG_GAP
        self._passes = self._passes_in_mode = 0
        self._is_trial = False
        self._lost_passes = self._lost_to_prompts = 0.0  # in this trial
        self._last_ms = float("inf")

    def speedup(self, mode: Mode | None = None) -> float:
        """That of the best mode, unless one is named; 0 for one that has not been measured."""
        return self._records[mode].speedup if mode else max(record.speedup for record in self._records.values())

    def choose(self, possible: Collection[Mode], not_worth_trying: Mode | None = None) -> None:
        if self._is_trial and self.mode in possible:
            return
        best = max(possible, key=self.speedup)
        due = [mode for mode in possible if self._records[mode].next_trial <= self._passes and mode != not_worth_trying]
        trial = next((mode for mode in due if mode != best or not self.speedup(mode)), None)
        if trial or best != self.mode:
            if self.speedup(self.mode):
                self._rest(self.mode, _LEAST_GAP)
            self.mode, self._is_trial = trial or best, trial is not None
            self._passes_in_mode, self.has_proposals = 0, False
            self._lost_passes = self._lost_to_prompts = 0.0

    def observe(self, plain_ms: float, taken_ms: float, has_new_prompts: bool = False) -> None:
        """One pass: what its tokens would have taken plain, and what they took."""
        taken_ms = self._last_ms = min(taken_ms, _STALL * self._last_ms)
        self._passes += 1
        lost = 1 - plain_ms / taken_ms / max(self.speedup(), 1.0)
        # The drafter reads a prompt once for a whole answer, which a few passes must not be made to pay for.
        is_reading = self.mode != Mode.PLAIN and (not self.has_proposals or (has_new_prompts and self._is_trial))
        if is_reading:
            self._lost_to_prompts += lost
            return
        self._lost_passes += lost
        self._passes_in_mode += 1
        if self._passes_in_mode <= _SETTLING_PASSES:
            return
        for record in self._records.values():
            record.plain_ms *= 1 - 1 / _MEMORY_PASSES
            record.taken_ms *= 1 - 1 / _MEMORY_PASSES
        record = self._records[self.mode]
        record.plain_ms += plain_ms
        record.taken_ms += taken_ms
        if self._is_trial and self._has_verdict():
            self._is_trial = False
            affordable_gap = (self._lost_passes + self._lost_to_prompts) / _TRIAL_SHARE
            self._rest(self.mode, min(affordable_gap, record.longest_gap))
            record.longest_gap *= _GAP_GROWTH
        elif not self._is_trial and self._passes_in_mode > _LEAST_GAP:
            record.longest_gap = _LEAST_GAP

    def _has_verdict(self) -> bool:
        # Plain passes are all alike, so a few say enough. So do a few of a mode that is losing heavily.
        is_clear = self.mode == Mode.PLAIN or self._lost_passes > _CLEAR_LOSS
        if self._passes_in_mode < _SETTLING_PASSES + (_FEW_PASSES if is_clear else _TRIAL_PASSES):
            return False
        # A trial that is gaining goes on, until it has outweighed the mode's worse past.
        return self._lost_passes >= 0 or self.speedup(self.mode) == self.speedup()

    def _rest(self, mode: Mode, passes: float) -> None:
        record = self._records[mode]
        record.next_trial = max(record.next_trial, self._passes + max(passes, _LEAST_GAP))
