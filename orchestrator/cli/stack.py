"""Runs the three programs as child processes, none of which outlives this one."""

import os
import re
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from typing import Self

from draftwire.errors import ConfigError
from draftwire.process.flags import flag_names
from draftwire.process.options import ORCHESTRATOR_ADDRESS, ServerOptions
from draftwire.process.reporting import Reporter
from draftwire.process.supervisor import ChildEndedError, ChildError, Supervisor
from orchestrator.cli.neuron_cores import divide_cores
from orchestrator.cli.options import StackOptions
from orchestrator.cli.programs import ANY_PORT, Programs
from orchestrator.options import FrontOptions, ServiceOptions

_PRIVATE = ANY_PORT, "--drain-seconds=0"  # for a service that only our orchestrator uses


class Stack:
    """Entering starts the programs, and returns when they serve at `address`."""

    def __init__(self, options: StackOptions, front: FrontOptions, server: ServerOptions, reporter: Reporter) -> None:
        self.address = ""
        self.announcement = ""
        self._supervisor = Supervisor(reporter)
        self.children = self._supervisor.children
        self._programs = Programs(options, front, server)
        self._server = server
        self._reporter = reporter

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
            for role in ("orchestrator", "target", "draft"):
                if child := self.children.get(role):
                    child.terminate()
                    with suppress(subprocess.TimeoutExpired):
                        child.wait(self._server.drain_seconds + 1 if self.announcement else 0)
        finally:
            self._supervisor.close()

    def wait(self) -> None:
        """Block for as long as requests can be served, and then raise."""
        while True:
            try:
                with self._naming_our_flags():
                    self._supervisor.take_event()
            except ChildEndedError as ended:
                if ended.role != "draft":
                    raise
                print(f"warning: {ended}; going on without a drafter", file=sys.stderr)

    def _start(self) -> None:
        programs, options = self._programs, self._programs.options
        options.rounds.fixed_budget()
        if not find_spec("torch"):
            raise ConfigError(
                "this installation has no torch, so it cannot run a model: give --server ADDR, "
                f"such as {ORCHESTRATOR_ADDRESS}, or start an orchestrator alone with draftwire serve"
            )
        self._reporter.waiting("Starting the services")
        target_cores, draft_cores = divide_cores(options.target, options.draft, os.environ)
        variables = programs.service_variables()
        if programs.has_drafter:
            self._supervisor.start("draft", [*programs.draft(), *_PRIVATE], variables | draft_cores)
        target_model = options.target_model
        if programs.drafter_names_target:
            target_model = self._await("draft", "names_target")
        self._supervisor.start("target", [*programs.target(target_model), *_PRIVATE], variables | target_cores)

        services = ServiceOptions(
            target=[self._await("target", "listening")],
            draft=[self._await("draft", "listening")] if programs.has_drafter else None,
            startup_timeout=float("inf"),  # a download takes as long as it takes, and a failure is reported
        )
        self._supervisor.start("orchestrator", programs.orchestrator(services), programs.orchestrator_variables())
        self.address = self._await("orchestrator", "listening")
        self.announcement = self._await("orchestrator", "ready")

    def _await(self, role: str, kind: str) -> str:
        with self._naming_our_flags():
            return self._supervisor.wait_for(role, kind)

    @contextmanager
    def _naming_our_flags(self) -> Iterator[None]:
        try:
            yield
        except ChildError as error:
            error.args = (_with_our_flags(str(error), error.role, self._programs.options),)
            raise


def _with_our_flags(message: str, role: str, options: StackOptions) -> str:
    """A service names its own flag, such as --dtype, where the user typed --target-dtype."""
    ours = flag_names(StackOptions)

    def rename(flag: re.Match[str]) -> str:
        negation, name = flag[1] or "", flag[2]
        typed_bare = role == "target" and getattr(options, name, None)  # --lora and --revision need no prefix
        return f"--{negation}{role}-{name}" if f"{role}-{name}" in ours and not typed_bare else flag[0]

    return re.sub(r"(?<![\w-])--(no-)?([a-z][a-z0-9-]*)", rename, message)
