"""The other clients, and what they notice."""

import itertools
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial

import httpx
import psutil

from draftwire.client import Client
from draftwire.errors import DraftwireError

SECONDS = 60
MOST_GROWTH_MB = 1000


@dataclass
class Watch:
    pause: float = 0.0  # the longest between two chunks, or that a new client waited
    health: float = 0.0  # the slowest answer
    growth_mb: float = 0.0


class Bystander:
    """Streams without end, polls /health, and adds up the memory of the programs and their children."""

    def __init__(self, client: Client, url: str) -> None:
        self._watch, self._base_mb = Watch(), float("inf")
        self._last_chunk = time.monotonic()
        for work in (partial(self._stream, client), partial(self._poll, url), self._weigh):
            threading.Thread(target=work, daemon=True).start()

    @contextmanager
    def watching(self) -> Iterator[Watch]:
        time.sleep(0.5)
        self._base_mb, self._watch = memory_mb(), Watch()
        yield self._watch
        time.sleep(0.3)
        self._watch.pause = max(self._watch.pause, time.monotonic() - self._last_chunk)
        self._base_mb = float("inf")  # the next case may start programs of its own
        self._watch = Watch()

    def newcomer(self, request: Callable[[], str]) -> str:
        """Another client's request, whose wait counts as a pause."""
        started = time.monotonic()
        status = request()
        self._watch.pause = max(self._watch.pause, time.monotonic() - started)
        return status

    def _stream(self, client: Client) -> None:
        with suppress(DraftwireError, ValueError):  # the run is over
            for seed in itertools.count():
                for _ in client.generate("Once", seed=seed, max_tokens=200, ignore_eos=True):
                    now = time.monotonic()
                    self._watch.pause, self._last_chunk = max(self._watch.pause, now - self._last_chunk), now

    def _poll(self, url: str) -> None:
        with httpx.Client(timeout=SECONDS) as http, suppress(httpx.HTTPError):
            while True:
                seconds = http.get(f"{url}/health").elapsed.total_seconds()
                self._watch.health = max(self._watch.health, seconds)
                time.sleep(0.1)

    def _weigh(self) -> None:
        while True:
            self._watch.growth_mb = max(self._watch.growth_mb, memory_mb() - self._base_mb)
            if self._watch.growth_mb > MOST_GROWTH_MB:
                for child in psutil.Process().children():
                    child.kill()
            time.sleep(0.02)


def memory_mb() -> float:
    """Pages that a grammar's process shares with the one that forked it count twice."""
    total = 0
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            total += child.memory_info().rss
    return total / 1e6
