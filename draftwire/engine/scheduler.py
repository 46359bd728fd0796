"""Decides which sequences hold cache memory and which rows share each pass. It touches no tensor.

The work of one round is a *job*: a generator that yields a segment whenever it needs the model, and is sent the
output. Jobs are written for one sequence, and batched here.
"""

import logging
import time
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, TypeVar

from draftwire.engine.prefill_chunk import PrefillChunk
from draftwire.engine.runner import Output, Runner, Segment
from draftwire.errors import DraftwireError, UnavailableError
from draftwire.info import Load

log = logging.getLogger(__name__)

T = TypeVar("T")
Job = Generator[Segment, Output, T]
# Given a job's result, the job that follows it without leaving the engine's thread, and its slots; or None.
Sequel = Callable[[Any], tuple[Job[Any], int] | None]

_IDLE_SECONDS = 2.0  # a sequence that has asked for nothing in this long loses its seniority
_DECODE_ROWS = 16  # a trunk longer than this is a prefill


def run_whole(segment: Segment, on_output: Callable[[Output], None] = lambda output: None) -> Job[Output]:
    """Yield a segment until all of it has run, since the scheduler may run only the start of a long trunk."""
    while True:
        output = yield segment
        on_output(output)
        if output.rows == segment.rows:
            return output
        _, segment = segment.split(output.rows)


@dataclass(eq=False)
class Work:
    """A job, and the cache that it needs. Lower sequence numbers are older, and go first."""

    sequence: int
    job: Job[Any]
    slots: int
    prefix: Callable[[], Sequence[int]]  # the tokens that may come from the prefix cache, if the sequence has no cache
    salt: int = 0
    result: Future[Any] = field(default_factory=Future)
    segment: Segment | None = None
    sequel: Sequel | None = None
    length: Callable[[], int] | None = None  # of the sequence; without it, LongRoPE always has its long factors


@dataclass
class _Resident:
    """A sequence that holds cache memory."""

    answered_at: float | None = None  # None while it has work
    turnaround: float = 0.0  # how long it last took to come back
    short_rope: bool = False


class Scheduler:
    def __init__(self, runner: Runner, max_sequences: int, max_rows: int) -> None:
        self.pass_rows = 0  # of the latest pass, or of the one that is running
        self.prefill_rows = 0  # among them
        self.fastest_pass_seconds = 0.0
        self._runner = runner
        self._max_sequences = max_sequences
        self._max_rows = max_rows
        self._waiting: dict[int, Work] = {}
        self._running: dict[int, Work] = {}
        self._residents: dict[int, _Resident] = {}
        self._pass_seconds = 0.0
        self._preemptions = 0
        self._prefill_chunk = PrefillChunk(max_rows)

    @property
    def has_running(self) -> bool:
        return bool(self._running)

    @property
    def has_waiting(self) -> bool:
        return bool(self._waiting)

    def load(self, open_sequences: int) -> Load:
        runner = self._runner
        return Load(open_sequences, runner.total_slots, runner.free_slots, len(self._waiting), self._preemptions)

    def add(self, work: Work) -> None:
        self._waiting[work.sequence] = work
        if (resident := self._residents.get(work.sequence)) and resident.answered_at:
            resident.turnaround, resident.answered_at = time.monotonic() - resident.answered_at, None

    def remove(self, sequence: int) -> None:
        self._waiting.pop(sequence, None)
        self._running.pop(sequence, None)
        self._evict(sequence)
        if not self._residents and self._runner.free_slots != self._runner.total_slots:
            log.error("the KV cache leaked: %d of %d slots are free", self._runner.free_slots, self._runner.total_slots)

    def admit(self) -> None:
        """Start the waiting jobs that memory allows. A job that has started always has the memory to finish."""
        blocked = False
        for sequence in sorted(self._waiting):
            work = self._waiting[sequence]
            # Nothing new overtakes a sequence that is waiting for memory.
            if (blocked and sequence not in self._residents) or not self._reserve(work):
                blocked = True
                continue
            self._running[sequence] = self._waiting.pop(sequence)
            self._resume(work, None)

    def patience(self) -> float:
        """Seconds that the next pass may wait for streams that are about to return.

        Without this, two groups of streams would take turns for ever, each paying for a whole pass over the weights.
        """
        now, window = time.monotonic(), self._pass_seconds / 2
        for resident in self._residents.values():
            if resident.answered_at and resident.turnaround <= window and now < resident.answered_at + window:
                return resident.answered_at + window - now
        return 0.0

    def step(self) -> None:
        """Run one pass."""
        pending = [(work, work.segment) for _, work in sorted(self._running.items()) if work.segment]
        decoding = [(work, segment) for work, segment in pending if len(segment.trunk) <= _DECODE_ROWS]
        decode_rows = sum(segment.rows for _, segment in decoding)
        prefills = self._prefills(pending, decode_rows) if len(decoding) < len(pending) else []
        batch = decoding + prefills
        self.prefill_rows = sum(segment.rows for _, segment in prefills)
        self.pass_rows = decode_rows + self.prefill_rows
        started = time.monotonic()
        try:
            outputs = self._runner.run([segment for _, segment in batch])
        except Exception as error:
            log.exception("a pass failed")
            # Any one of them may be the cause, so those that shared the pass are told to try again.
            kind = UnavailableError if len(batch) > 1 else DraftwireError
            for work, _ in batch:
                self._fail(work, kind(f"the model's pass failed: {error!r}"))
            return
        self._pass_seconds = time.monotonic() - started
        self.fastest_pass_seconds = min(self.fastest_pass_seconds or self._pass_seconds, self._pass_seconds)
        self._prefill_chunk.observe(decode_rows, self.prefill_rows, self._pass_seconds)
        for (work, _), output in zip(batch, outputs, strict=True):
            self._resume(work, output)

    def _prefills(self, pending: Sequence[tuple[Work, Segment]], decode_rows: int) -> list[tuple[Work, Segment]]:
        prompts = [(work, segment) for work, segment in pending if len(segment.trunk) > _DECODE_ROWS]
        if not self._runner.capabilities.chunked_prefill:
            # Whole prompts, but one to a pass, so that running streams get a turn between them.
            return prompts[:1]
        between_rounds = any(not self._is_idle(each) for each in self._residents.values() if each.answered_at)
        rows = self._prefill_chunk.rows(decode_rows) if decode_rows or between_rounds else self._max_rows
        batch = []
        for work, segment in prompts:
            if rows > 0:
                divisible = min(len(segment.trunk), segment.rows - max(segment.outputs, 1))
                batch.append((work, segment.split(rows)[0] if rows < divisible else segment))
                rows -= batch[-1][1].rows
        return batch

    def _reserve(self, work: Work) -> bool:
        sequence, runner = work.sequence, self._runner
        short_rope = work.length is not None and runner.capabilities.has_short_rope(work.length())
        if sequence in self._residents and self._residents[sequence].short_rope != short_rope:
            self._evict(sequence)  # its job computes the cache again, with the long factors
        new = sequence not in self._residents
        if new:
            runner.open(sequence, work.prefix(), work.salt, short_rope)
            self._residents[sequence] = _Resident(short_rope=short_rope)
        while len(self._residents) > self._max_sequences or not runner.can_reserve(sequence, work.slots):
            victims = [
                other
                for other, resident in self._residents.items()
                if other not in self._running and (other > sequence or self._is_idle(resident))
            ]
            if not victims:
                if new:
                    self._evict(sequence)
                return False
            # The sequence keeps its tokens, so its next job computes the cache again and gets the same bits.
            self._evict(max(victims, key=lambda other: (self._is_idle(self._residents[other]), other)))
            self._preemptions += 1
        runner.reserve(sequence, work.slots)
        return True

    def _resume(self, work: Work, output: Output | None) -> None:
        try:
            work.segment = next(work.job) if output is None else work.job.send(output)
        except StopIteration as finished:
            self._finish(work, finished.value)
        except Exception as error:
            self._fail(work, error)

    def _finish(self, work: Work, result: Any) -> None:
        del self._running[work.sequence]
        following = work.sequel and work.sequel(result)
        if following:
            work.job, work.slots = following
            self._waiting[work.sequence] = work
        else:
            self._residents[work.sequence].answered_at = time.monotonic()
            work.result.set_result(result)

    def _fail(self, work: Work, error: Exception) -> None:
        self.remove(work.sequence)
        work.result.set_exception(error)

    def _evict(self, sequence: int) -> None:
        if self._residents.pop(sequence, None):
            self._runner.release(sequence)

    @staticmethod
    def _is_idle(resident: _Resident) -> bool:
        return resident.answered_at is not None and time.monotonic() - resident.answered_at > _IDLE_SECONDS
