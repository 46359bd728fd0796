"""Runs the three programs as child processes, none of which outlives this one."""

import os
import re
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Self

from draftwire.errors import ConfigError
from draftwire.process.flags import ENVIRONMENT_PREFIX, flag_names, to_arguments
from draftwire.process.options import DEFAULT_DRAFT, DEFAULT_TARGET, ServerOptions, TlsOptions
from draftwire.process.reporting import Reporter
from draftwire.process.supervisor import ChildEndedError, ChildError, Supervisor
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
        self._supervisor = Supervisor(reporter)
        self.children = self._supervisor.children
        self._options = apply_fusion(options)
        self._front = front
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
            for role in _MODULES:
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
        self._supervisor.start(role, [sys.executable, "-P", "-m", _MODULES[role], "serve", *arguments], variables)

    def _await(self, role: str, kind: str) -> str:
        with self._naming_our_flags():
            return self._supervisor.wait_for(role, kind)

    @contextmanager
    def _naming_our_flags(self) -> Iterator[None]:
        try:
            yield
        except ChildError as error:
            error.args = (_with_our_flags(str(error), error.role, self._options),)
            raise


def _with_our_flags(message: str, role: str, options: StackOptions) -> str:
    """A service names its own flag, such as --dtype, where the user typed --target-dtype."""
    ours = flag_names(StackOptions)

    def rename(flag: re.Match[str]) -> str:
        negation, name = flag[1] or "", flag[2]
        typed_bare = role == "target" and getattr(options, name, None)  # --lora and --revision need no prefix
        return f"--{negation}{role}-{name}" if f"{role}-{name}" in ours and not typed_bare else flag[0]

    return re.sub(r"(?<![\w-])--(no-)?([a-z][a-z0-9-]*)", rename, message)


def apply_fusion(options: StackOptions) -> StackOptions:
    """With --fused-draft-model there is no draft service, and a chain's length is compiled into the target."""
    verify, rounds = options.verify, options.rounds
    if not verify.fused_draft_model:
        return options
    if options.draft_model not in (None, "none"):
        raise ConfigError("give --draft-model or --fused-draft-model, not both")
    if rounds.speculative_token_tree:
        raise ConfigError("a fused head drafts a chain; for --speculative-token-tree, give the head as --draft-model")
    lengths = {verify.max_speculative_tokens, rounds.num_speculative_tokens} - {None}
    if len(lengths) > 1:
        raise ConfigError("for a fused head, --num-speculative-tokens and --max-speculative-tokens mean the same")
    return replace(
        options,
        draft_model="none",
        verify=replace(verify, max_speculative_tokens=next(iter(lengths), None)),
        rounds=replace(rounds, num_speculative_tokens=None),
    )
