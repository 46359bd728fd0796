"""The thread on which a service does its work, off the event loop."""

import asyncio
import logging
import os
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any, Protocol

log = logging.getLogger(__name__)


class Worker(Protocol):
    def delay(self) -> float | None:
        """Seconds until the next step is due, or None if nothing is to be done until a message comes."""

    def step(self) -> None: ...


class Engine:
    """Takes in all the messages that have come, runs one step, and so on. Only its thread touches the worker."""

    def __init__(self, worker: Worker) -> None:
        self.turn = 0  # counts up as a step starts and as it ends, so it is odd during one
        self._worker = worker
        self._inbox: SimpleQueue[Callable[[], object] | None] = SimpleQueue()
        self.thread = threading.Thread(target=self._serve, name="engine", daemon=True)
        self.thread.start()

    def call(self, function: Callable[..., object], *arguments: Any) -> None:
        """Have a function called between two steps."""
        self._inbox.put(partial(function, *arguments))

    def close(self) -> None:
        self._inbox.put(None)

    def _serve(self) -> None:
        try:
            while self._read_inbox():
                self.turn += 1
                self._worker.step()
                self.turn += 1
        except Exception:
            # A service that looks healthy but answers nothing is worse than a dead one, which gets replaced.
            log.exception("the engine failed")
            os._exit(1)

    def _read_inbox(self) -> bool:
        """Until a step is due. False once the engine is closed."""
        while True:
            delay = self._worker.delay() if self._inbox.empty() else None
            if delay is not None and delay <= 0:
                return True
            with suppress(Empty):
                message = self._inbox.get(timeout=delay)
                if message is None:
                    return False
                message()


def on_this_loop(function: Callable[..., object]) -> Callable[..., None]:
    """For the engine's thread to call: the function then runs on the event loop that is running now."""
    loop = asyncio.get_running_loop()

    def post(*arguments: Any) -> None:
        with suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(function, *arguments)

    return post
