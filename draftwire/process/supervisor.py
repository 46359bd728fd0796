"""Starts one of the three programs as a child process, which reports on a pipe and never outlives its parent."""

import json
import os
import signal
import subprocess
import threading
from collections.abc import Mapping, Sequence
from queue import SimpleQueue
from typing import IO, Any

from draftwire.errors import DraftwireError
from draftwire.process.flags import ENVIRONMENT_PREFIX
from draftwire.process.reporting import Reporter


class ChildError(DraftwireError):
    """A child has failed, and said why."""

    def __init__(self, role: str, message: str) -> None:
        super().__init__(message)
        self.role = role


class ChildEndedError(ChildError):
    def __init__(self, role: str, status: int) -> None:
        how = f"exited with status {status}" if status >= 0 else f"was killed by {signal.Signals(-status).name}"
        super().__init__(role, f"the {role} process {how}" + " (out of memory?)" * (status == -signal.SIGKILL))


class Supervisor:
    """Children that belong together: while one of them is waited for, the failure of any is raised."""

    def __init__(self, reporter: Reporter | None = None) -> None:
        """`reporter` shows the children's progress."""
        self.children: dict[str, subprocess.Popen[bytes]] = {}  # by role
        self._reporter = reporter
        self._events: SimpleQueue[list[Any]] = SimpleQueue()
        self._heard: dict[tuple[str, str], str] = {}

    def start(
        self,
        role: str,
        command: Sequence[str],
        variables: Mapping[str, str] | None = None,
        log: IO[Any] | None = None,
    ) -> "subprocess.Popen[bytes]":
        """It does not wait for the child, which logs to `log` or else to our own stderr."""
        # Our own DRAFTWIRE_ variables have been read, and would mean something else to a child.
        environment = {name: value for name, value in os.environ.items() if not name.startswith(ENVIRONMENT_PREFIX)}
        child = self.children[role] = subprocess.Popen(
            [*command, "--supervised"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            env={**environment, **(variables or {})},
            process_group=0,  # Ctrl-C comes here alone, so that the programs stop in order
        )
        threading.Thread(target=self._relay, args=(role, child), daemon=True).start()
        return child

    def wait_for(self, role: str, kind: str, timeout: float | None = None) -> str:
        """What the child has reported, by the name of `Reporter`'s method. Silence for `timeout` raises queue.Empty."""
        while (role, kind) not in self._heard:
            self.take_event(timeout)
        return self._heard[role, kind]

    def take_event(self, timeout: float | None = None) -> None:
        role, kind, *details = self._events.get(timeout=timeout)
        if kind == "failed":
            raise ChildError(role, details[0])
        if kind == "ended":
            raise ChildEndedError(role, details[0])
        if kind != "progress":
            self._heard[role, kind] = details[0]
        elif self._reporter:
            self._reporter.progress(*details)

    def close(self) -> None:
        """Kill whichever children are left."""
        for child in self.children.values():
            child.kill()
            child.wait()
            assert child.stdin
            child.stdin.close()

    def _relay(self, role: str, child: "subprocess.Popen[bytes]") -> None:
        assert child.stdout
        with child.stdout:
            for line in child.stdout:
                if line.startswith(b'["'):  # a library may print something of its own
                    self._events.put([role, *json.loads(line)])
        self._events.put([role, "ended", child.wait()])
