"""A batch's progress: a bar on a terminal, and otherwise a line of the log now and then."""

import logging
import sys
import time
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from orchestrator.batch.answering import Result

log = logging.getLogger("draftwire")

_LOG_SECONDS = 10.0
_FAILURES_LOGGED = 10


class Tally:
    def __init__(self, total: int, kept: int) -> None:
        self.answered = kept
        self.failed = 0
        self._total, self._kept, self._tokens = total, kept, 0
        self._started = self._logged = time.monotonic()
        columns = BarColumn(), MofNCompleteColumn(), TimeRemainingColumn(), TextColumn("{task.description}")
        self._bar = Progress(*columns, console=Console(stderr=True), transient=True, disable=not sys.stderr.isatty())
        self._task = self._bar.add_task("", total=total, completed=kept)

    def __enter__(self) -> Self:
        self._started = self._logged = time.monotonic()
        self._bar.start()
        return self

    def __exit__(self, *exception: object) -> None:
        if not self._bar.disable:
            self._bar.stop()

    def add(self, result: Result) -> None:
        error = result.fields["error"]
        self.failed += bool(error)
        self.answered += not error
        self._tokens += result.tokens
        if error and self.failed <= _FAILURES_LOGGED:
            log.warning("line %d failed: %s", result.line.number, error["message"][:300])
        self._bar.update(self._task, advance=1, description=f"{self.failed} failed, {self._speed()}")
        if self._bar.disable and time.monotonic() > self._logged + _LOG_SECONDS:
            self._logged = time.monotonic()
            log.info("%s", self)

    def __str__(self) -> str:
        earlier = f" ({self._kept} by an earlier run)" if self._kept else ""
        speed = f", {self._speed()}" if self._tokens else ""
        return f"{self.answered} of {self._total} lines answered{earlier}, {self.failed} failed{speed}"

    def _speed(self) -> str:
        return f"{self._tokens / (time.monotonic() - self._started):.1f} tokens a second"
