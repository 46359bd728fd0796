"""The programs one at a time, so that several set-ups can share a target and take turns."""

import sys
from collections.abc import Collection, Sequence
from contextlib import ExitStack
from dataclasses import dataclass

from draftwire.client import Client
from draftwire.process.options import DEFAULT_DRAFT, DEFAULT_TARGET
from draftwire.process.supervisor import ChildError, Supervisor

UNCACHED = "--no-enable-prefix-caching"


@dataclass(frozen=True)
class Service:
    address: str
    pid: int


class Programs(ExitStack):
    def target(self, *flags: str, cores: Collection[int] = ()) -> Service:
        return self.start(["target_service"], f"--model={DEFAULT_TARGET}", *flags, cores=cores)

    def drafter(self, *flags: str, model: str = DEFAULT_DRAFT, cores: Collection[int] = ()) -> Service:
        return self.start(["draft_service"], f"--model={model}", *flags, cores=cores)

    def orchestrator(self, target: str, drafter: str = "", *flags: str) -> Service:
        """Of the services at these addresses."""
        return self.start(["orchestrator"], f"--target={target}", *[f"--draft={drafter}"] * bool(drafter), *flags)

    def client(self, target: Service, drafter: str = "", *flags: str) -> Client:
        """Of a new orchestrator, which has served one short request. `drafter` is an address."""
        client = self.enter_context(Client(self.orchestrator(target.address, drafter, *flags).address))
        client.complete("Hello", max_tokens=4)
        return client

    def start(self, program: Sequence[str], *flags: str, cores: Collection[int] = ()) -> Service:
        """`program` is a module, and any arguments that come before `serve`."""
        quiet = "--listen=127.0.0.1:0", "--log-level=error", "--drain-seconds=0"
        pinning = ["taskset", "--cpu-list", ",".join(map(str, cores))] if cores else []
        role, supervisor = program[0], Supervisor()
        self.callback(supervisor.close)
        child = supervisor.start(role, [*pinning, sys.executable, "-m", *program, "serve", *quiet, *flags])
        try:
            supervisor.wait_for(role, "ready")
        except ChildError as error:
            raise SystemExit(f"{role} did not start: {error}") from None
        return Service(supervisor.wait_for(role, "listening"), child.pid)
