"""How slow work shows that it goes on: to the user during start-up, and to the watchdog during a pass."""

import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager

# What is being done, bytes so far, and bytes in all. With a total of 0, it is seconds so far of an unknown number.
Progress = Callable[[str, int, int], None]

_QUIET_SECONDS = 10.0

_steps: Counter[int] = Counter()  # by thread


def no_progress(label: str, done: int, total: int) -> None:
    pass


@contextmanager
def stage(label: str, progress: Progress) -> Iterator[None]:
    """A part of start-up whose length is not known. It is reported for as long as it keeps the user waiting."""
    started, ended = time.monotonic(), threading.Event()

    def report() -> None:
        while not ended.wait(_QUIET_SECONDS):
            progress(label, round(time.monotonic() - started), 0)

    reporter = threading.Thread(target=report, daemon=True)
    reporter.start()
    try:
        yield
    finally:
        ended.set()
        reporter.join()


def count_step() -> None:
    """A back end calls this as a part of a pass ends, such as a layer."""
    _steps[threading.get_ident()] += 1


def steps_of(thread: threading.Thread) -> int:
    return _steps[thread.ident or 0]
