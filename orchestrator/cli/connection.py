"""A client for a command: of the server that it names, or of three programs started for it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from draftwire.client import Client, ClientTls
from draftwire.errors import ConfigError
from draftwire.process.flags import typed_flags
from draftwire.process.options import ORCHESTRATOR_ADDRESS, ServerOptions
from draftwire.process.reporting import Reporter
from orchestrator.cli.options import StackOptions
from orchestrator.cli.stack import Stack
from orchestrator.options import FrontOptions, ServerChoice

_CHAIN_FLAG = "--num-speculative-tokens"


def client_for(choice: ServerChoice) -> Client:
    files = choice.tls_ca_certs, choice.tls_certfile, choice.tls_keyfile
    tls = ClientTls(*files) if choice.tls or any(files) else None
    return Client(choice.server or ORCHESTRATOR_ADDRESS, api_key=choice.api_key, tls=tls)


def private_stack(options: StackOptions, reporter: Reporter) -> Stack:
    """On a port of its own, quiet, and quick to stop."""
    return Stack(
        options, FrontOptions(listen="127.0.0.1:0"), ServerOptions(drain_seconds=0, log_level="warning"), reporter
    )


def refuse_stack_flags() -> None:
    """A running server is not set up by its clients, and a flag is never ignored in silence."""
    typed = [spelling for flag, spelling in typed_flags(StackOptions).items() if flag != _CHAIN_FLAG]
    if typed:
        raise ConfigError(f"{typed[0]} sets up a server, so it cannot be used with one that is running")


def request_fields(options: StackOptions) -> dict[str, Any]:
    """The one flag of a server's that a request can carry, and so a running server can be asked for."""
    typed = _CHAIN_FLAG in typed_flags(StackOptions)
    return {"num_speculative_tokens": options.rounds.num_speculative_tokens} if typed else {}


@contextmanager
def connect(choice: ServerChoice, options: StackOptions, reporter: Reporter) -> Iterator[Client]:
    if choice.server:
        refuse_stack_flags()
        with client_for(choice) as client:
            yield client
    else:
        with private_stack(options, reporter) as stack, Client(stack.address) as client:
            yield client
