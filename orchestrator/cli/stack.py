"""Runs the three programs as child processes, none of which outlives this one."""

import json
import os
import re
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from dataclasses import replace
from queue import SimpleQueue
from typing import Any, Self

from draftwire.errors import DraftwireError
from draftwire.process.flags import ENVIRONMENT_PREFIX, flag_names, to_arguments
from draftwire.process.options import DEFAULT_DRAFT, DEFAULT_TARGET, ServerOptions, TlsOptions
from draftwire.process.reporting import Reporter
from orchestrator.cli.fusion import apply_fusion
from orchestrator.cli.neuron_cores import divide_cores
from orchestrator.cli.options import StackOptions
from orchestrator.options import FrontOptions, ServiceOptions

_ANY_PORT = "--listen=127.0.0.1:0"
_MODULES = {"orchestrator": "orchestrator", "target": "target_service", "draft": "draft_service"}


class Stack:
    """Entering starts the programs, and returns when they serve at `address`."""

    def __init__(self, options: StackOptions, front: FrontOptions, server: ServerOptions, reporter: Reporter) -> None:
        self.address = ""
        self.announcement = ""
        self.children: dict[str, subprocess.Popen[bytes]] = {}
        self._options = apply_fusion(options)
        self._front = front
        self._server = replace(server, supervised=True)
        self._reporter = reporter
        self._events: SimpleQueue[list[Any]] = SimpleQueue()
        self._heard: dict[tuple[str, str], str] = {}

    def __enter__(self) -> Self:
        try:
            self._start()
        except BaseException:
            self.__exit__()
            raise
        finally:
            self._reporter.clear()
        return self

    def __exit__(self, *exception: object) -> None:
        try:
            # The orchestrator drains first, while it still has its services.
            for role in _MODULES:
                if child := self.children.get(role):
                    child.terminate()
                    with suppress(subprocess.TimeoutExpired):
                        child.wait(self._server.drain_seconds + 1 if self.announcement else 0)
        finally:
            for child in self.children.values():
                child.kill()
                child.wait()
                assert child.stdin
                child.stdin.close()

    def wait(self) -> None:
        """Block for as long as requests can be served, and then raise."""
        while True:
            try:
                self._next_event()
            except _ChildEndedError as ended:
                if ended.role != "draft":
                    raise
                print(f"warning: {ended}; going on without a drafter", file=sys.stderr)

    def _start(self) -> None:
        options = self._options
        options.rounds.fixed_budget()
        self._reporter.waiting("Starting the services")
        target = replace(options.target, revision=options.target.revision or options.revision)
        target = replace(target, lora=target.lora or options.lora)
        target_model = options.target_model
        draft_model = options.draft_model or (DEFAULT_DRAFT if target_model in (None, DEFAULT_TARGET) else "auto")
        inner = replace(self._server, tls=TlsOptions(), health_listen=None, drain_seconds=0)
        target_cores, draft_cores = divide_cores(options.target, options.draft, os.environ)
        if draft_model != "none":
            named = {"--target-model": target_model, "--target-revision": target.revision}
            arguments = [f"{flag}={value}" for flag, value in named.items() if value]
            arguments += to_arguments(options.draft, options.capacity, options.drafter, inner)
            self._spawn("draft", [f"--model={draft_model}", _ANY_PORT, *arguments], draft_cores)
        if not target_model and options.draft_model not in (None, "none", "suffix", "auto"):
            target_model = self._await("draft", "names_target")
        arguments = to_arguments(target, options.capacity, options.verify, inner)
        self._spawn("target", [f"--model={target_model or DEFAULT_TARGET}", _ANY_PORT, *arguments], target_cores)

        services = ServiceOptions(
            target=[self._await("target", "listening")],
            draft=[self._await("draft", "listening")] if draft_model != "none" else None,
            max_num_seqs=options.capacity.max_num_seqs,
            startup_timeout=float("inf"),  # a download takes as long as it takes, and a failure is reported
        )
        # The keys go by environment, which other users cannot read as they can a command line.
        keys = {f"{ENVIRONMENT_PREFIX}API_KEY": " ".join(self._front.api_keys())}
        self._spawn(
            "orchestrator",
            to_arguments(services, replace(self._front, api_key=None), options.rounds, self._server),
            keys,
        )
        self.address = self._await("orchestrator", "listening")
        self.announcement = self._await("orchestrator", "ready")

    def _spawn(self, role: str, arguments: list[str], variables: dict[str, str] | None = None) -> None:
        # Our own DRAFTWIRE_ variables have been read, and would mean something else to a child.
        environment = {name: value for name, value in os.environ.items() if not name.startswith(ENVIRONMENT_PREFIX)}
        child = self.children[role] = subprocess.Popen(
            [sys.executable, "-P", "-m", _MODULES[role], "serve", *arguments],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=environment | (variables or {}),
            process_group=0,  # Ctrl-C comes here alone, so that the programs stop in order
        )
        threading.Thread(target=self._relay, args=(role, child), daemon=True).start()

    def _relay(self, role: str, child: "subprocess.Popen[bytes]") -> None:
        assert child.stdout
        with child.stdout:
            for line in child.stdout:
                if line.startswith(b'["'):  # a library may print something of its own
                    self._events.put([role, *json.loads(line)])
        self._events.put([role, "ended", child.wait()])

    def _await(self, role: str, kind: str) -> str:
        while (role, kind) not in self._heard:
            self._next_event()
        return self._heard[role, kind]

    def _next_event(self) -> None:
        role, kind, *details = self._events.get()
        if kind == "progress":
            self._reporter.progress(*details)
        elif kind == "failed":
            raise DraftwireError(_with_our_flags(details[0], role, self._options))
        elif kind == "ended":
            raise _ChildEndedError(role, details[0])
        else:
            self._heard[role, kind] = details[0]


def _with_our_flags(message: str, role: str, options: StackOptions) -> str:
    """A service names its own flag, such as --dtype, where the user typed --target-dtype."""
    ours = flag_names(StackOptions)

    def rename(flag: re.Match[str]) -> str:
        negation, name = flag[1] or "", flag[2]
        typed_bare = role == "target" and getattr(options, name, None)  # --lora and --revision need no prefix
        return f"--{negation}{role}-{name}" if f"{role}-{name}" in ours and not typed_bare else flag[0]

    return re.sub(r"(?<![\w-])--(no-)?([a-z][a-z0-9-]*)", rename, message)


class _ChildEndedError(DraftwireError):
    def __init__(self, role: str, status: int) -> None:
        how = f"exited with status {status}" if status >= 0 else f"was killed by {signal.Signals(-status).name}"
        super().__init__(f"the {role} process {how}" + " (out of memory?)" * (status == -signal.SIGKILL))
        self.role = role
