"""How a program tells of its start-up and its failure: on the terminal, or to the parent that started it."""

import json
import logging
import sys
import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from draftwire.process.escaping import as_prose, one_line

if TYPE_CHECKING:
    from rich.progress import Progress, TaskID

log = logging.getLogger("draftwire")


class Reporter:
    """Draws progress bars on a terminal, and otherwise logs each quarter of the way."""

    def __init__(self, quiet_seconds: float = 0) -> None:
        """For `quiet_seconds` it logs nothing, so that a command whose output is text starts without chatter."""
        self.before_ready: Callable[[], None] = lambda: None
        self._quiet_until = time.monotonic() + quiet_seconds
        self._lock = threading.Lock()
        self._bars: Progress | None = None
        self._tasks: dict[str, TaskID] = {}
        self._quarters: dict[str, int] = {}

    def progress(self, label: str, done: int, total: int) -> None:
        with self._lock:
            if sys.stderr.isatty():
                self._draw(label, done, total)
            elif time.monotonic() < self._quiet_until:
                return
            elif not total:
                log.info("%s: %s", label, _size(done, total))
            elif self._quarters.get(label) != (quarter := 4 * done // total) and total > 50e6:
                self._quarters[label] = quarter
                log.info("%s: %s", label, _size(done, total))

    def waiting(self, label: str) -> None:
        """A step whose length is not known."""
        if sys.stderr.isatty():
            with self._lock:
                self._draw(label, 0, 0)

    def listening(self, address: str) -> None:
        log.debug("listening on %s", address)

    def names_target(self, name: str) -> None:
        """A drafter says which target its checkpoint is for, or "" for none in particular."""

    def ready(self, message: str) -> None:
        self.before_ready()
        self.clear()
        log.info("%s", message)

    def failed(self, message: str) -> None:
        self.clear()
        print(f"error: {one_line(message)}", file=sys.stderr, flush=True)

    def clear(self) -> None:
        with self._lock:
            if self._bars:
                self._bars.stop()
            self._bars, self._tasks = None, {}

    def _draw(self, label: str, done: int, total: int) -> None:
        from rich.console import Console
        from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn

        if not self._bars:
            columns = (
                SpinnerColumn(),
                TextColumn("{task.description}", markup=False),
                BarColumn(),
                TextColumn("{task.fields[size]}"),
            )
            self._bars = Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False)
            self._bars.start()
        if label not in self._tasks:
            self._tasks[label] = self._bars.add_task(one_line(label), total=total or None, size="")
        self._bars.update(self._tasks[label], completed=done, total=total or None, size=_size(done, total))


class PipeReporter(Reporter):
    """Writes each call as a JSON line, for the parent to repeat on its own reporter."""

    def progress(self, label: str, done: int, total: int) -> None:
        self._send("progress", label, done, total)

    def listening(self, address: str) -> None:
        self._send("listening", address)

    def names_target(self, name: str) -> None:
        self._send("names_target", name)

    def ready(self, message: str) -> None:
        self.before_ready()
        self._send("ready", message)

    def failed(self, message: str) -> None:
        self._send("failed", message)

    def _send(self, *event: Any) -> None:
        with self._lock:
            print(json.dumps(event), flush=True)


def _size(done: int, total: int) -> str:
    if total:
        return f"{done / 1e6:.0f} of {total / 1e6:.0f} MB"
    return f"{done} s so far" if done else ""


class _CurrentStderr:
    """A progress bar replaces sys.stderr while it shows, to keep other lines above itself."""

    def write(self, text: str) -> None:
        sys.stderr.write(text)

    def flush(self) -> None:
        sys.stderr.flush()


class _OneLineFormatter(logging.Formatter):
    """Only a record's first line starts in the first column, whatever its message or traceback quotes."""

    def formatMessage(self, record: logging.LogRecord) -> str:
        return one_line(super().formatMessage(record))

    def format(self, record: logging.LogRecord) -> str:
        return as_prose(super().format(record)).replace("\n", "\n  ")


def configure_logging(program: str, level: str) -> None:
    pattern = f"%(asctime)s %(levelname)s {program}: %(message)s"
    handler = logging.StreamHandler(_CurrentStderr())
    handler.setFormatter(_OneLineFormatter(pattern, "%Y-%m-%d %H:%M:%S"))
    logging.basicConfig(handlers=[handler], level=logging.WARNING)
    for package in ("draftwire", "draft_service", "target_service", "orchestrator"):
        logging.getLogger(package).setLevel(level.upper())
    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
