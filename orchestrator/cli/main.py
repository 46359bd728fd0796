"""The commands. Each imports what it needs only when it runs, so that --help is instant."""

import io
import logging
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Literal

import typer

from draftwire.errors import require
from draftwire.process.commands.app import showing_first
from draftwire.process.commands.command_line import RUNNING
from draftwire.process.flags import new_app, with_groups
from draftwire.process.options import ServerOptions
from draftwire.process.reporting import Reporter, configure_logging
from orchestrator.bench.options import BenchOptions
from orchestrator.cli.options import BatchOptions, ChatOptions, HttpFlags, OutputFlags, StackOptions
from orchestrator.cli.shorthand import front_of_up, with_http, with_model
from orchestrator.options import FrontOptions, OrchestratorOptions, ServerChoice

log = logging.getLogger(__name__)

_FIRST_OF_UP = "--draft-model", "--host", "--port", "--max-model-len", "--api-key"
_FIRST_OF_SERVE = "--target", "--draft", "--listen", "--http", "--api-key"
_FIRST_OF_BENCH = "--compare", "--prompts", "--concurrency", "--max-tokens", "--server"

_MODEL = Annotated[str | None, typer.Argument(metavar="MODEL", help="A hub name, a folder, a GGUF or repo:Q4_K_M.")]

app = new_app(
    "Speculative decoding as gRPC services. Any flag can also be set as DRAFTWIRE_<FLAG>, or in a --config file."
)


@contextmanager
def _command(log_level: str = "info", quiet_seconds: float = 45, supervised: bool = False) -> Iterator[Reporter]:
    from draftwire.process.program import errors_as_exit, report_to_parent

    configure_logging("draftwire", log_level)
    if ignored := RUNNING.get().ignored:
        log.info("these flags have no effect here, and cannot change an answer: %s", ", ".join(ignored))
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
    image: Annotated[
        list[Path] | None,
        typer.Option(metavar="FILE", envvar="DRAFTWIRE_IMAGE", help="An image to ask about. May be repeated."),
    ] = None,
) -> None:
    """Answer one prompt. Without --server, start the three programs for it."""
    from orchestrator.cli import connection, conversation

    with _command() as reporter:
        text = sys.stdin.read() if prompt == "-" else prompt
        require(text, "the prompt is empty")
        images = conversation.read_images(image or ())
        output.sampling.validate()
        with connection.connect(server, stack, reporter) as client:
            conversation.generate(
                client, text, raw, output, images, model=server.model_name, **connection.request_fields(stack)
            )


@app.command()
@with_groups
def chat(
    output: OutputFlags, options: ChatOptions, server: ServerChoice, stack: StackOptions, model: _MODEL = None
) -> None:
    """Hold a conversation. Without --server, start the three programs for it."""
    from orchestrator.cli import connection, conversation

    with _command() as reporter:
        output.sampling.validate()
        require(not (model and server.server), "MODEL starts a server; --model-name picks one of --server's models")
        with connection.connect(server, with_model(stack, model), reporter) as client:
            conversation.chat(
                client, output, options.history, model=server.model_name, **connection.request_fields(stack)
            )


@app.command(cls=showing_first(*_FIRST_OF_UP), short_help="Run the three programs on this host.")
@with_groups
def up(
    stack: StackOptions,
    http: HttpFlags,
    front: FrontOptions,
    server: ServerOptions,
    model: _MODEL = None,
    only: Annotated[
        Literal["orchestrator", "target", "draft"] | None,
        typer.Option(help="Become this one program, as each of Compose's containers does."),
    ] = None,
) -> None:
    """Run the draft service, the target service and the orchestrator on this host.

    It also takes the flags of vllm serve, such as --speculative-config and --tensor-parallel-size, and those of
    llama-server, such as -m, -md, -hf and -c.
    """
    from orchestrator.cli.container import become
    from orchestrator.cli.programs import Programs
    from orchestrator.cli.stack import Stack

    with _command(server.log_level, quiet_seconds=0, supervised=server.supervised) as reporter:
        stack = with_model(stack, model)
        front = front_of_up(front, http, stack, model, supervised=server.supervised)
        if only:
            become(only, Programs(stack, front, server), reporter)
        with suppress(KeyboardInterrupt), Stack(stack, front, server, reporter) as running:
            reporter.listening(running.address)
            reporter.ready(running.announcement)
            running.wait()


@app.command(cls=showing_first(*_FIRST_OF_SERVE), short_help="Run the orchestrator alone.")
@with_groups
def serve(options: OrchestratorOptions, http: HttpFlags) -> None:
    """Run the orchestrator alone, in front of services that run elsewhere."""
    from draftwire.process.program import run_server
    from orchestrator.server import serve_orchestrator

    async def run(reporter: Reporter) -> None:
        await serve_orchestrator(replace(options, front=with_http(options.front, http)), reporter)

    run_server("orchestrator", options.server, run)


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


def main() -> None:
    arguments = sys.argv[1:]
    # `vllm serve MODEL`, with only the program's name changed. Our own `serve` takes no model.
    if arguments[:1] == ["serve"] and arguments[1:] and not arguments[1].startswith("-"):
        arguments[0] = "up"
    app(arguments, prog_name="draftwire")
