"""Runs a scheduler on a thread of its own, off the event loop."""

import asyncio
import itertools
import logging
import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

from draftwire.engine.runner import Runner
from draftwire.engine.scheduler import Job, Scheduler, Work
from draftwire.errors import UnavailableError
from draftwire.info import Load

log = logging.getLogger(__name__)

T = TypeVar("T")

_RETRY_SECONDS = 0.25  # how often blocked work looks for a sequence that has gone idle


class Engine:
    """Its methods are for the event loop. The runner is for jobs alone, which run on the engine's thread."""

    def __init__(self, runner: Runner, max_sequences: int, max_rows: int) -> None:
        self.runner = runner
        self._scheduler = Scheduler(runner, max_sequences, max_rows)
        self._inbox: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._numbers = itertools.count()
        self._open_sequences = 0
        self._waiters: set[asyncio.Future[Any]] = set()
        self.problem = ""  # why it takes no jobs
        self.turn = 0  # counts up as the thread starts work and as it ends it, so it is odd in between
        threading.Thread(target=self._serve, name="engine", daemon=True).start()

    @property
    def pass_rows(self) -> int:
        """For a job: the size of the pass that it has just been in."""
        return self._scheduler.pass_rows

    @property
    def slowest_pass_seconds(self) -> float:
        """What the running pass would take if each of its rows needed a pass of its own."""
        return self._scheduler.pass_rows * self._scheduler.fastest_pass_seconds

    def open(self) -> int:
        self._open_sequences += 1
        return next(self._numbers)

    async def run(
        self, sequence: int, job: Job[T], slots: int, prefix: Callable[[], Sequence[int]], salt: int = 0
    ) -> T:
        """Run a job once the sequence has room for `slots`. Its cache may be gone since the last one."""
        if self.problem:
            raise UnavailableError(self.problem)
        loop, work = asyncio.get_running_loop(), Work(sequence, job, slots, prefix, salt)
        waiter: asyncio.Future[T] = loop.create_future()
        work.result.add_done_callback(lambda result: loop.call_soon_threadsafe(_pass_on, result, waiter))
        self._waiters.add(waiter)
        self._inbox.put(partial(self._scheduler.add, work))
        try:
            return await waiter
        finally:
            self._waiters.discard(waiter)

    def refuse_jobs(self, problem: str) -> None:
        """Fail those that have begun too, without waiting for the thread."""
        self.problem = problem
        for waiter in self._waiters:
            if not waiter.done():
                waiter.set_exception(UnavailableError(problem))

    def release(self, sequence: int) -> None:
        self._open_sequences -= 1
        self._inbox.put(partial(self._scheduler.remove, sequence))

    def load(self) -> Load:
        return self._scheduler.load(self._open_sequences)

    def close(self) -> None:
        self._inbox.put(None)

    def _serve(self) -> None:
        try:
            while self._read_inbox():
                self.turn += 1
                self._scheduler.admit()
                if self._scheduler.has_running:
                    self._scheduler.step()
                self.turn += 1
        except Exception:
            # A service that looks healthy but answers nothing is worse than a dead one, which gets replaced.
            log.exception("the engine failed")
            os._exit(1)

    def _read_inbox(self) -> bool:
        scheduler = self._scheduler
        timeout = scheduler.patience() if scheduler.has_running else _RETRY_SECONDS if scheduler.has_waiting else None
        with suppress(Empty):
            while (message := self._inbox.get(timeout=timeout)) is not None:
                message()
                timeout = scheduler.patience() if scheduler.has_running or scheduler.has_waiting else 0
            return False
        return True


def _pass_on(result: Future[T], waiter: asyncio.Future[T]) -> None:
    if waiter.done():
        return
    if error := result.exception():
        waiter.set_exception(error)
    else:
        waiter.set_result(result.result())
