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
from draftwire.engine.scheduler import Job, Scheduler, Sequel, Work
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
        self._inbox: SimpleQueue[Sequence[Callable[[], None]] | None] = SimpleQueue()
        self._numbers = itertools.count()
        self.open_sequences = 0
        self._waiters: set[asyncio.Future[Any]] = set()
        self._loop: asyncio.AbstractEventLoop | None = None
        # Each of these crosses between the threads as a whole, since a crossing costs more than a small job.
        self._for_engine: list[Callable[[], None]] = []
        self._for_loop: list[Callable[[], object]] = []
        self.problem = ""  # why it takes no jobs
        self.turn = 0  # counts up as the thread starts work and as it ends it, so it is odd in between
        self.thread = threading.Thread(target=self._serve, name="engine", daemon=True)
        self.thread.start()

    @property
    def pass_rows(self) -> int:
        """For a job: the size of the pass that it has just been in."""
        return self._scheduler.pass_rows

    @property
    def prefill_rows(self) -> int:
        """Likewise: how many of those rows were parts of long prompts."""
        return self._scheduler.prefill_rows

    @property
    def slowest_pass_seconds(self) -> float:
        """What the running pass would take if each of its rows needed a pass of its own."""
        return self._scheduler.pass_rows * self._scheduler.fastest_pass_seconds

    def open(self) -> int:
        self.open_sequences += 1
        return next(self._numbers)

    async def run(
        self,
        sequence: int,
        job: Job[T],
        slots: int,
        prefix: Callable[[], Sequence[int]],
        salt: int = 0,
        sequel: Sequel | None = None,
        length: Callable[[], int] | None = None,
    ) -> T:
        """Run a job once the sequence has room for `slots`. Its cache may be gone since the last one."""
        if self.problem:
            raise UnavailableError(self.problem)
        self._loop = asyncio.get_running_loop()
        work = Work(sequence, job, slots, prefix, salt, sequel=sequel, length=length)
        waiter: asyncio.Future[T] = self._loop.create_future()
        work.result.add_done_callback(lambda result: self.post(partial(_pass_on, result, waiter)))
        self._waiters.add(waiter)
        if not self._for_engine:
            self._loop.call_soon(self._hand_over)
        self._for_engine.append(partial(self._scheduler.add, work))
        try:
            return await waiter
        finally:
            self._waiters.discard(waiter)

    def post(self, callback: Callable[[], object]) -> None:
        """For a job: have this called on the event loop, together with the others from its pass."""
        self._for_loop.append(callback)

    def refuse_jobs(self, problem: str) -> None:
        """Fail those that have begun too, without waiting for the thread."""
        self.problem = problem
        for waiter in self._waiters:
            if not waiter.done():
                waiter.set_exception(UnavailableError(problem))

    def release(self, sequence: int) -> None:
        self.open_sequences -= 1
        self._for_engine.append(partial(self._scheduler.remove, sequence))
        self._hand_over()

    def load(self) -> Load:
        return self._scheduler.load(self.open_sequences)

    def close(self) -> None:
        self._inbox.put(None)

    def _hand_over(self) -> None:
        if self._for_engine:
            self._inbox.put(self._for_engine)
            self._for_engine = []

    def _admit(self) -> None:
        self._scheduler.admit()
        if self._for_loop and self._loop:
            with suppress(RuntimeError):  # the loop has closed
                self._loop.call_soon_threadsafe(_call_each, self._for_loop)
            self._for_loop = []

    def _serve(self) -> None:
        try:
            while self._read_inbox():
                self.turn += 1
                self._admit()
                if self._scheduler.has_running:
                    self._scheduler.step()
                    self._admit()
                self.turn += 1
        except Exception:
            # A service that looks healthy but answers nothing is worse than a dead one, which gets replaced.
            log.exception("the engine failed")
            os._exit(1)

    def _read_inbox(self) -> bool:
        scheduler = self._scheduler
        timeout = scheduler.patience() if scheduler.has_running else _RETRY_SECONDS if scheduler.has_waiting else None
        with suppress(Empty):
            while (messages := self._inbox.get(timeout=timeout)) is not None:
                _call_each(messages)
                timeout = scheduler.patience() if scheduler.has_running or scheduler.has_waiting else 0
            return False
        return True


def _call_each(callbacks: Sequence[Callable[[], object]]) -> None:
    for callback in callbacks:
        callback()


def _pass_on(result: Future[T], waiter: asyncio.Future[T]) -> None:
    if waiter.done():
        return
    if error := result.exception():
        waiter.set_exception(error)
    else:
        waiter.set_result(result.result())
