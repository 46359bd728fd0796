"""The commands. Each imports what it needs only when it runs, so that --help is instant."""

import io
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Annotated, Literal

import typer

from draftwire.errors import require
from draftwire.process.commands.app import showing_first
from draftwire.process.flags import new_app, with_groups
from draftwire.process.options import ServerOptions
from draftwire.process.reporting import Reporter, configure_logging
from orchestrator.bench.options import BenchOptions
from orchestrator.cli.options import BatchOptions, ChatOptions, OutputFlags, StackOptions
from orchestrator.options import FrontOptions, OrchestratorOptions, ServerChoice

_FIRST_OF_UP = "--target-model", "--draft-model", "--http", "--max-model-len", "--api-key"
_FIRST_OF_SERVE = "--target", "--draft", "--listen", "--http", "--api-key"
_FIRST_OF_BENCH = "--compare", "--prompts", "--concurrency", "--max-tokens", "--server"

app = new_app(
    "Speculative decoding as gRPC services. Any flag can also be set as DRAFTWIRE_<FLAG>, or in a --config file."
)


@contextmanager
def _command(log_level: str = "info", quiet_seconds: float = 45, supervised: bool = False) -> Iterator[Reporter]:
    from draftwire.process.program import errors_as_exit, report_to_parent

    configure_logging("draftwire", log_level)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a model may say anything, whatever the terminal's encoding
    # Either stops the children in order. A shell's background job starts with SIGINT ignored, so that is set too.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
    reporter = report_to_parent() if supervised else Reporter(quiet_seconds)
    with errors_as_exit(reporter):
        yield reporter


@app.command()
@with_groups
def generate(
    prompt: Annotated[str, typer.Argument(help="The prompt, or - to read it from stdin.")],
    output: OutputFlags,
    server: ServerChoice,
    stack: StackOptions,
    raw: Annotated[
        bool, typer.Option("--raw", envvar="DRAFTWIRE_RAW", help="Continue the text, with no chat template.")
    ] = False,
) -> None:
    """Answer one prompt. Without --server, start the three programs for it."""
    from orchestrator.cli import connection, conversation

    with _command() as reporter:
        text = sys.stdin.read() if prompt == "-" else prompt
        require(text, "the prompt is empty")
        output.sampling.validate()
        with connection.connect(server, stack, reporter) as client:
            conversation.generate(
                client, text, raw, output, model=server.model_name, **connection.request_fields(stack)
            )


@app.command()
@with_groups
def chat(output: OutputFlags, options: ChatOptions, server: ServerChoice, stack: StackOptions) -> None:
    """Hold a conversation. Without --server, start the three programs for it."""
    from orchestrator.cli import connection, conversation

    with _command() as reporter:
        output.sampling.validate()
        with connection.connect(server, stack, reporter) as client:
            conversation.chat(
                client, output, options.history, model=server.model_name, **connection.request_fields(stack)
            )


@app.command(cls=showing_first(*_FIRST_OF_UP), short_help="Run the three programs on this host.")
@with_groups
def up(
    stack: StackOptions,
    front: FrontOptions,
    server: ServerOptions,
    only: Annotated[
        Literal["orchestrator", "target", "draft"] | None,
        typer.Option(help="Become this one program, as each of Compose's containers does."),
    ] = None,
) -> None:
    """Run the draft service, the target service and the orchestrator on this host."""
    from orchestrator.cli.container import become
    from orchestrator.cli.programs import Programs
    from orchestrator.cli.stack import Stack

    if only:
        with _command(server.log_level, quiet_seconds=0) as reporter:
            become(only, Programs(stack, front, server), reporter)
    with (
        _command(server.log_level, quiet_seconds=0, supervised=server.supervised) as reporter,
        suppress(KeyboardInterrupt),
        Stack(stack, front, server, reporter) as running,
    ):
        reporter.listening(running.address)
        reporter.ready(running.announcement)
        running.wait()


@app.command(cls=showing_first(*_FIRST_OF_SERVE), short_help="Run the orchestrator alone.")
@with_groups
def serve(options: OrchestratorOptions) -> None:
    """Run the orchestrator alone, in front of services that run elsewhere."""
    from draftwire.process.program import run_server
    from orchestrator.server import serve_orchestrator

    run_server("orchestrator", options.server, lambda reporter: serve_orchestrator(options, reporter))


@app.command()
@with_groups
def status(server: ServerChoice) -> None:
    """Show a running orchestrator's load, speed-up and services. Exits with 1 if a model has no target."""
    from orchestrator.cli.connection import client_for
    from orchestrator.cli.status import show_status

    with _command(), client_for(server) as client:
        info = client.info()
        if server.model_name:
            info = info.for_model(server.model_name)
        show_status(info)
        if any(all(target.problem for target in part.targets) for part in info.models or [info]):
            raise SystemExit(1)


@app.command(cls=showing_first(*_FIRST_OF_BENCH), short_help="Measure speed, and whether drafting pays.")
@with_groups
def bench(options: BenchOptions, server: ServerChoice, stack: StackOptions) -> None:
    """Measure speed at the client: of --server, of any OpenAI-compatible --url, or of the three programs."""
    from orchestrator.cli.bench import run_bench

    with _command() as reporter:
        run_bench(options, server, stack, reporter)


@app.command()
@with_groups
def batch(
    requests: Annotated[Path, typer.Argument(metavar="IN", help="A request on each line, in OpenAI's batch format.")],
    results: Annotated[Path, typer.Argument(metavar="OUT", help="The results. Answers that it has already are kept.")],
    options: BatchOptions,
    server: ServerChoice,
    stack: StackOptions,
) -> None:
    """Answer a file of requests. Without --server, start the three programs for it."""
    from orchestrator.cli.batch import run_batch

    with _command() as reporter:
        run_batch(requests, results, options, server, stack, reporter)


def _spread_lists(arguments: list[str]) -> list[str]:
    """`--target A B` as `--target A --target B`, which is the only form that typer reads."""
    lists = ["--target", "--draft", "--served-model-name"]
    if arguments[:1] in (["up"], ["serve"]):  # a client has one key, and its prompt may follow it
        lists.append("--api-key")
    spread: list[str] = []
    for argument in arguments:
        if not argument.startswith("-") and len(spread) > 1 and spread[-2] in lists:
            spread.append(spread[-2])
        spread.append(argument)
    return spread


def main() -> None:
    app(_spread_lists(sys.argv[1:]), prog_name="draftwire")
