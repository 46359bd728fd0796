"""Decides which sequences hold cache memory, and how much of their prompts joins each pass."""

import itertools
import logging
import time
from collections.abc import Sequence
from typing import TypeVar

from draftwire.engine.runner import Output, Runner, Segment, most_slots
from draftwire.errors import first_line
from draftwire.images.spans import ImageSpan
from draftwire.info import Load

log = logging.getLogger(__name__)

DECODE_ROWS = 16  # a longer backlog is a prefill
RETRY_SECONDS = 0.25  # how often work that lacks memory looks for a sequence that has gone idle
TRIAL_TOKENS = (0, 1)

_IDLE_SECONDS = 2.0  # a sequence that has asked for nothing in this long loses its seniority
_STRETCH = 3.0  # the most that prompts should multiply the time of a pass by, while other sequences wait for it
# A newcomer waits for the running pass, so a lone prompt's lasts only the longer of these, however deep it is.
_LONE_SECONDS, _LONE_STRETCH = 0.5, 32.0
_FIRST_SHARE = 8  # until passes have been timed, prompts get this fraction of the most rows
_LEAST_ROWS = 8
_GRAIN = 16  # slots are reserved so many at a time, so that most passes need no new ones

_numbers = itertools.count()


class CachedSequence:
    """A sequence as the scheduler sees it. It may lose its cache between any two passes, and then computes it again."""

    def __init__(self, salt: int = 0) -> None:
        self.number = next(_numbers)  # names it to the runner; a lower one is older
        self.salt = salt
        self.images: Sequence[ImageSpan] = ()  # whose contents its cache depends on
        self.short_rope = False  # whether its cache has LongRoPE's short factors
        self.reserved = 0  # slots; 0 while it has no cache
        self.must_renew = False  # its reservation reaches past the runner's lookahead
        self.active_at = 0.0

    def reusable_prefix(self) -> Sequence[int]:
        """The tokens whose slots may come from the prefix cache."""
        return ()

    def is_idle(self, now: float) -> bool:
        return now - self.active_at > _IDLE_SECONDS


S = TypeVar("S", bound=CachedSequence)


class Scheduler:
    def __init__(self, runner: Runner, max_sequences: int, max_rows: int | None) -> None:
        max_rows = max_rows or runner.capabilities.prefill_rows
        self.runner = runner
        self.max_slots = most_slots(runner)
        self.pass_rows = 0  # of the latest pass, or of the one that is running
        self.fastest_pass_seconds = 0.0
        self.failed_trial = ""  # why the model gives no tokens, as far as is known
        self._max_sequences = max_sequences
        self._max_rows = max_rows
        self._residents: dict[int, CachedSequence] = {}
        self._waiting = self._preemptions = 0
        self._chunk_rows = max_rows / _FIRST_SHARE
        self._lone_rows = max_rows
        self._decode_seconds = 0.0

    def load(self) -> Load:
        return Load(0, self.runner.total_slots, self.runner.free_slots, self._waiting, self._preemptions)

    def reserve(self, sequences: Sequence[S], slots: Sequence[int]) -> list[S]:
        """Those of the sequences, which come oldest first, that there is memory for."""
        now = time.monotonic()
        for sequence in sequences:
            sequence.active_at = now
        granted, blocked = [], False
        for sequence, wanted in zip(sequences, slots, strict=True):
            # Nothing new overtakes a sequence that is waiting for memory.
            may_grow = sequence.reserved or not blocked
            has_room = wanted <= sequence.reserved and not sequence.must_renew
            if has_room or (may_grow and self._grow(sequence, wanted, now)):
                granted.append(sequence)
            else:
                blocked = True
        self._waiting = len(sequences) - len(granted)
        return granted

    def choose_rope_factors(self, sequence: CachedSequence, length: int) -> None:
        """Under LongRoPE, a sequence that outgrows the short factors computes its whole cache again with the long."""
        is_short = length <= self.runner.capabilities.short_context
        if is_short != sequence.short_rope:
            self.release(sequence)
            sequence.short_rope = is_short

    def release(self, sequence: CachedSequence) -> None:
        if self._residents.pop(sequence.number, None):
            sequence.reserved = 0
            self.runner.release(sequence.number)
        runner = self.runner
        if not self._residents:
            self._waiting = 0
            if runner.free_slots != runner.total_slots:
                log.error("the KV cache leaked: %d of %d slots are free", runner.free_slots, runner.total_slots)

    def share_prefill(self, backlogs: Sequence[int], decode_rows: int) -> list[int]:
        """How many rows of each prompt's backlog join the next pass.

        Beside other sequences that is a few dozen on a CPU, where each row costs, and a whole batch on an accelerator.
        """
        if not self.runner.capabilities.chunked_prefill:
            # Whole prompts, but one to a pass, so that running sequences get a turn between them.
            return [backlogs[0]] + [0] * (len(backlogs) - 1)
        left = self._lone_rows
        now = time.monotonic()
        if sum(not each.is_idle(now) for each in self._residents.values()) > len(backlogs):
            # No fewer than the others have, or prompts would starve as the server fills.
            left = min(max(int(self._chunk_rows), decode_rows, _LEAST_ROWS), self._max_rows)
        shares = []
        for backlog in backlogs:
            shares.append(min(backlog, left))
            left -= shares[-1]
        return shares

    def run(self, batch: Sequence[Segment]) -> Output:
        self.pass_rows = sum([segment.rows for segment in batch])
        return self.runner.run(batch)

    def observe(self, seconds: float, prefill_rows: int = 0) -> None:
        """The time of a pass, sampling included."""
        self.fastest_pass_seconds = min(self.fastest_pass_seconds or seconds, seconds)
        if prefill_rows > DECODE_ROWS and seconds:
            allowed = max(_LONE_SECONDS, _LONE_STRETCH * self.fastest_pass_seconds)
            self._lone_rows = min(max(int(prefill_rows * allowed / seconds), 2 * DECODE_ROWS), self._max_rows)
        if not prefill_rows:
            self._decode_seconds = seconds
        elif self._decode_seconds and seconds:
            scale = min(max(_STRETCH * self._decode_seconds / seconds, 0.5), 2.0)
            fitting = prefill_rows * scale
            # The short end of a prompt shows only that the chunk could be at least so long.
            self._chunk_rows = fitting if scale < 1 else max(fitting, self._chunk_rows)

    def trial(self) -> None:
        """Run a harmless sequence, which tells a broken model from a request that failed."""
        sequence = CachedSequence()
        try:
            if self.reserve([sequence], [len(TRIAL_TOKENS)]):
                logits = self.run([Segment(sequence.number, TRIAL_TOKENS, outputs=1)]).logits
                self.failed_trial = "" if logits.max().isfinite() else "the model's logits are not finite"
        except Exception as error:
            self.failed_trial = f"the model's pass failed: {first_line(error)}"
        finally:
            self.release(sequence)

    def _grow(self, sequence: CachedSequence, slots: int, now: float) -> bool:
        """`now` is when the pass began to be gathered, so that none of its own sequences can seem idle."""
        number, is_new = sequence.number, not sequence.reserved
        slots = min(slots + -slots % _GRAIN, self.max_slots)
        if is_new:
            self.runner.open(number, sequence.reusable_prefix(), sequence.salt, sequence.short_rope, sequence.images)
            self._residents[number] = sequence
        while len(self._residents) > self._max_sequences or not self.runner.can_reserve(number, slots):
            victims = [each for each in self._residents.values() if each.number > number or each.is_idle(now)]
            if not victims:
                if is_new or sequence.must_renew:  # it has no room that it could go on in
                    self.release(sequence)
                return False
            self.release(max(victims, key=lambda each: (each.is_idle(now), each.number)))
            self._preemptions += 1
        self.runner.reserve(number, slots)
        lookahead = self.runner.capabilities.lookahead
        sequence.reserved = slots
        sequence.must_renew = bool(lookahead) and slots > self.runner.length(number) + lookahead
        return True
