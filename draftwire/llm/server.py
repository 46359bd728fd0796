"""The `draftwire up` that an LLM starts for itself.

Each program ends when the pipe from its parent closes, which the system sees to however this process dies.
"""

import json
import os
import subprocess
import sys
import threading
from collections.abc import Mapping
from contextlib import suppress
from queue import Empty
from typing import Any
from weakref import WeakSet

from tqdm.auto import tqdm

from draftwire.errors import ConfigError
from draftwire.process.escaping import one_line
from draftwire.process.reporting import Reporter
from draftwire.process.supervisor import ChildEndedError, ChildError, Supervisor

_ROLE = "server"
_PRIVATE = {"listen": "127.0.0.1:0", "drain_seconds": 0, "log_level": "warning"}
_STOP_SECONDS = 10.0


class OwnServer:
    def __init__(self) -> None:
        self._bars = _StartUpBars()
        self._supervisor = Supervisor(self._bars)
        self._last_line = ""
        self._failure = ""
        _servers.add(self)

    def start(self, settings: Mapping[str, Any], variables: Mapping[str, str]) -> str:
        """Gives its address, once it serves. `settings` are the flags of `up`."""
        command = [sys.executable, "-P", "-m", "orchestrator", "up", *as_flags({**_PRIVATE, **settings})]
        reading, writing = os.pipe()
        self._log = threading.Thread(target=self._repeat_log, args=(reading,), daemon=True)
        self._log.start()
        try:
            with os.fdopen(writing, "wb") as log:
                self._supervisor.start(_ROLE, command, variables, log)
            self._supervisor.wait_for(_ROLE, "ready")
            return self._supervisor.wait_for(_ROLE, "listening")
        except ChildEndedError as error:  # it gave no cause, as when a flag's value cannot be read
            self._log.join(_STOP_SECONDS)
            raise ConfigError(f"{error}. {self._last_line}".strip()) from None
        except ChildError as error:
            raise ConfigError(str(error)) from None
        finally:
            self._bars.clear()

    def failure(self) -> str:
        """Why it no longer serves, once a request has found that it does not."""
        try:
            while not self._failure:
                self._supervisor.take_event(_STOP_SECONDS)
        except ChildError as error:
            self._failure = str(error)
        except Empty:
            pass
        return self._failure

    def stop(self) -> None:
        """It returns when the programs have ended, so that their memory is free for the next model."""
        for child in self._supervisor.children.values():
            child.terminate()
            with suppress(subprocess.TimeoutExpired):
                child.wait(_STOP_SECONDS)
            self._supervisor.close()
            if self._log is not threading.current_thread():  # the collector may call this on any thread
                self._log.join(_STOP_SECONDS)

    def disown(self) -> None:
        """In a forked process, whose copy of the pipe would keep the server alive, and whose exit would stop it."""
        for child in self._supervisor.children.values():
            assert child.stdin
            child.stdin.close()
        self._supervisor.children.clear()

    def _repeat_log(self, pipe: int) -> None:
        """Through sys.stderr, which is all that a notebook shows."""
        with os.fdopen(pipe, errors="replace") as lines:
            for line in lines:
                self._last_line = line.strip() or self._last_line
                with suppress(OSError, ValueError):  # the server would block if nobody read on
                    sys.stderr.write(line)


class _StartUpBars(Reporter):
    """Downloads and loading, as bars that work in a notebook too."""

    def __init__(self) -> None:
        super().__init__()
        self._shown: dict[str, tqdm[Any]] = {}

    def progress(self, label: str, done: int, total: int) -> None:
        if label not in self._shown:
            style: Any = {"total": total, "unit": "B", "unit_scale": True} if total else {"bar_format": "{desc}{n} s"}
            self._shown[label] = tqdm(desc=f"{one_line(label)}: ", leave=False, **style)
        self._shown[label].update(done - self._shown[label].n)

    def clear(self) -> None:
        while self._shown:
            self._shown.popitem()[1].close()


def as_flags(settings: Mapping[str, Any]) -> list[str]:
    """`up` knows which of them there are, and refuses the others by name."""
    flags = []
    for name, value in settings.items():
        is_repeated = isinstance(value, list | tuple) and all(isinstance(item, str) for item in value)
        for item in value if is_repeated else [value]:
            if item is not None and item != "":
                flags.append(f"--{name.replace('_', '-')}={_as_text(item)}")
    return flags


def _as_text(value: Any) -> str:
    if isinstance(value, bool | dict | list | tuple):
        return json.dumps(value, default=_as_text)
    if type(value).__module__ == "torch":  # a dtype
        return str(value).removeprefix("torch.")
    return str(value)


def _disown_all() -> None:
    for server in _servers:
        server.disown()


_servers = WeakSet[OwnServer]()
os.register_at_fork(after_in_child=_disown_all)
