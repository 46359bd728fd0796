"""The draftwire-draft command."""

import os
import time
from typing import Annotated

import typer

from draft_service.options import DraftOptions, TargetChoice, TrainOptions
from draftwire.process.escaping import one_line
from draftwire.process.flags import new_app, with_groups
from draftwire.process.options import HeadOptions

app = new_app("Draftwire's draft service, which guesses the target's next tokens.")


@app.command()
@with_groups
def serve(options: DraftOptions) -> None:
    """Serve a drafter over gRPC."""
    from draft_service.server import serve_drafter
    from draftwire.process.program import run_server
    from draftwire.process.ranks import is_follower

    if is_follower(options.device):
        from draftwire.engine.runners.parallel.follower import follow

        follow(options.model, options.device, options.capacity, drafter=True)
    run_server("draft", options.server, lambda reporter: serve_drafter(options, reporter))


@app.command("compile")
@with_groups
def compile_for_neuron(options: DraftOptions) -> None:
    """Compile a draft model for AWS Neuron as serve would with the same flags, and print the folder."""
    from draftwire.engine.runners.neuron.compilation import compile_command

    compile_command(options.model, options.device, options.capacity, drafter=True)


@app.command()
@with_groups
def inspect(
    path: Annotated[str, typer.Argument(help="A hub name, a folder, a GGUF, or a config.json alone.")],
    target: TargetChoice,
    overrides: HeadOptions,
    revision: Annotated[str | None, typer.Option(envvar="DRAFTWIRE_REVISION", help="Its revision on the Hub.")] = None,
) -> None:
    """Say what a draft checkpoint is, and with --target-model, whether serve would take the pair."""
    from draft_service import inspection
    from draftwire.process.program import errors_as_exit
    from draftwire.process.reporting import Reporter, configure_logging

    configure_logging("draft", "info")
    with errors_as_exit(reporter := Reporter()):
        facts = inspection.inspect(path, revision, target, overrides, reporter.progress)
    for label, text in facts:
        print(f"{label + ':':<12}{one_line(text)}")


@app.command()
@with_groups
def train(options: TrainOptions) -> None:
    """Train a head for a target, on text that the target writes or on your own conversations."""
    started = time.monotonic()  # importing torch takes seconds of the budget
    # Torch's idle threads spin, which slows a step several times over when another program wants the cores.
    os.environ.setdefault("GOMP_SPINCOUNT", "10000")
    from draft_service.training.command import train_head
    from draftwire.process.program import errors_as_exit
    from draftwire.process.reporting import Reporter, configure_logging

    configure_logging("train", "info")
    with errors_as_exit(reporter := Reporter()):
        acceptance = train_head(options, reporter, started)
    print(f"Saved the head in {options.output}. Held out, {acceptance}")


def main() -> None:
    app(prog_name="draftwire-draft")
