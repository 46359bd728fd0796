"""Whether tokens come out of an engine: a trial at start-up and after a failure, and a watch on every pass."""

import asyncio
import logging
from collections.abc import AsyncIterator
from itertools import chain

from draftwire.engine.engine import Engine
from draftwire.engine.runner import Runner, Segment
from draftwire.engine.scheduler import TRIAL_TOKENS, Scheduler
from draftwire.engine.weights.checkpoint import Checkpoint
from draftwire.engine.weights.hub import ModelFiles
from draftwire.errors import ConfigError, UnavailableError
from draftwire.process.progress import stage, steps_of

log = logging.getLogger(__name__)

_TICK_SECONDS = 0.25
_REPORT_SECONDS = 15.0  # how often a long pass is logged
_STILL_SECONDS = 30.0  # that a pass may go without progress, beyond what its rows could cost
_MARGIN = 4  # on that cost, for long contexts and busy machines
_HOPELESS_SECONDS = 120.0  # after this the service exits, since not every supervisor restarts an unhealthy one


def require_finite_logits(runner: Runner, files: ModelFiles) -> None:
    """Before an engine has the runner."""
    sequence = -1
    runner.open(sequence)
    runner.reserve(sequence, len(TRIAL_TOKENS))
    with stage(f"Trying {files.name}", files.progress):
        output = runner.run([Segment(sequence, TRIAL_TOKENS, outputs=1)])
    runner.release(sequence)
    if output.logits.max().isfinite():
        return
    checkpoint = Checkpoint(files)
    broken = (name for name in checkpoint.shapes if not checkpoint.peek(name).isfinite().all())
    causes = chain((f"{name} holds NaN or infinity" for name in broken), ["its numbers overflow; try another --dtype"])
    raise ConfigError(f"the logits of {files.name} are not finite: {next(causes)}")


class Watchdog:
    def __init__(self, engine: Engine, scheduler: Scheduler, pass_timeout: float | None) -> None:
        self._engine = engine
        self._scheduler = scheduler
        self._pass_timeout = pass_timeout
        self._stuck = ""
        self._turn = self._steps = 0  # as the last tick found them
        # These add up ticks and do not read the clock, since a process that was suspended has not been stuck.
        self._seconds_in_pass = self._seconds_still = 0.0

    @property
    def problem(self) -> str:
        return self._stuck or self._scheduler.failed_trial

    async def problems(self) -> AsyncIterator[str]:
        """Each change of `problem`, to which "" is a recovery. Raises when there has been one for too long."""
        reported, ticks_ill = "", 0
        while ticks_ill * _TICK_SECONDS < _HOPELESS_SECONDS:
            await asyncio.sleep(_TICK_SECONDS)
            self._watch_pass()
            if self._scheduler.failed_trial and not self._stuck:
                self._engine.call(self._retry)
            ticks_ill = ticks_ill + 1 if self.problem else 0
            if self.problem != reported:
                reported = self.problem
                yield reported
        raise UnavailableError(f"{self.problem}, and it has not recovered")

    def _retry(self) -> None:
        if self._scheduler.failed_trial:
            self._scheduler.trial()

    def _watch_pass(self) -> None:
        """A pass may take any time for as long as it advances."""
        engine, scheduler = self._engine, self._scheduler
        turn, steps = engine.turn, steps_of(engine.thread)
        same_pass = turn == self._turn and turn % 2 == 1
        self._seconds_in_pass = self._seconds_in_pass + _TICK_SECONDS if same_pass else 0
        self._seconds_still = self._seconds_still + _TICK_SECONDS if same_pass and steps == self._steps else 0
        self._turn, self._steps = turn, steps

        row_by_row = scheduler.pass_rows * scheduler.fastest_pass_seconds
        allowed = self._pass_timeout or _STILL_SECONDS + _MARGIN * row_by_row
        if self._seconds_still > allowed:
            self._stuck = f"its model's pass has made no progress for {allowed:.0f} seconds"
            return
        self._stuck = ""
        if same_pass and self._seconds_in_pass % _REPORT_SECONDS == 0:
            message = "a pass of %d rows has run for %.0f s; it last advanced %.0f s ago"
            log.info(message, scheduler.pass_rows, self._seconds_in_pass, self._seconds_still)
