"""Whether tokens come out of an engine: a trial at start-up and after a failure, and a watch on every pass."""

import asyncio
from collections.abc import AsyncIterator
from itertools import chain

import numpy as np

from draftwire.engine.engine import Engine
from draftwire.engine.runner import Runner, Segment
from draftwire.engine.scheduler import Job, run_whole
from draftwire.engine.weights.checkpoint import Checkpoint
from draftwire.engine.weights.hub import ModelFiles
from draftwire.errors import ConfigError, DraftwireError, UnavailableError

_TICK_SECONDS = 0.25
_PASS_SECONDS = 30.0  # that any pass is allowed, beyond what its rows could cost
_MARGIN = 4  # on that cost, for long contexts and busy machines
_HOPELESS_SECONDS = 120.0  # after this the service exits, since not every supervisor restarts an unhealthy one
_TRIAL_TOKENS = (0, 1)


def require_finite_logits(runner: Runner, files: ModelFiles) -> None:
    """Before an engine has the runner."""
    sequence = -1
    runner.open(sequence)
    runner.reserve(sequence, len(_TRIAL_TOKENS))
    (output,) = runner.run([Segment(sequence, _TRIAL_TOKENS, outputs=1)])
    runner.release(sequence)
    if np.isfinite(output.logits.max()):
        return
    checkpoint = Checkpoint(files)
    broken = (name for name in checkpoint.shapes if not checkpoint.peek(name).isfinite().all())
    causes = chain((f"{name} holds NaN or infinity" for name in broken), ["its numbers overflow; try another --dtype"])
    raise ConfigError(f"the logits of {files.name} are not finite: {next(causes)}")


class Watchdog:
    def __init__(self, engine: Engine, pass_timeout: float | None) -> None:
        self._engine = engine
        self._pass_timeout = pass_timeout
        self._failed_trial = ""

    @property
    def problem(self) -> str:
        return self._engine.problem or self._failed_trial

    def require_working(self) -> None:
        if self.problem:
            raise UnavailableError(self.problem)

    async def problems(self) -> AsyncIterator[str]:
        """Each change of `problem`, to which "" is a recovery. Raises when there has been one for too long."""
        # Ticks, and not the clock: a process that was suspended has not been stuck.
        turn, ticks_in_turn, ticks_ill = 0, 0, 0
        reported = ""
        retrial: asyncio.Task[None] | None = None
        while ticks_ill * _TICK_SECONDS < _HOPELESS_SECONDS:
            await asyncio.sleep(_TICK_SECONDS)
            ticks_in_turn = ticks_in_turn + 1 if turn == self._engine.turn and turn % 2 else 0
            turn = self._engine.turn
            allowed = self._pass_timeout or _PASS_SECONDS + _MARGIN * self._engine.slowest_pass_seconds
            if ticks_in_turn * _TICK_SECONDS > allowed:
                self._engine.refuse_jobs(f"its model has been in one pass for over {allowed:.0f} seconds")
            else:
                self._engine.problem = ""
            if self._failed_trial and (not retrial or retrial.done()):
                retrial = asyncio.create_task(self.trial())
            ticks_ill = ticks_ill + 1 if self.problem else 0
            if self.problem != reported:
                reported = self.problem
                yield reported
        raise UnavailableError(f"{self.problem}, and it has not recovered")

    async def trial(self) -> None:
        """Run a harmless sequence, which tells a broken model from a request that failed."""
        sequence = self._engine.open()
        try:
            await self._engine.run(sequence, _trial(sequence), len(_TRIAL_TOKENS), tuple)
            self._failed_trial = ""
        except UnavailableError:
            pass  # the engine is stuck, or the pass was shared: the trial has shown nothing
        except DraftwireError as error:
            self._failed_trial = str(error)
        finally:
            self._engine.release(sequence)


def _trial(sequence: int) -> Job[None]:
    output = yield from run_whole(Segment(sequence, _TRIAL_TOKENS, outputs=1))
    if not np.isfinite(output.logits.max()):
        raise DraftwireError("the model's logits are not finite")
