"""The draftwire-draft command."""

import os
import time
from dataclasses import dataclass, field
from typing import Annotated, Literal

import typer

from draftwire.flags import flag, new_app, with_groups
from draftwire.options import (
    DEFAULT_DRAFT,
    DRAFT_ADDRESS,
    CapacityOptions,
    DeviceOptions,
    DrafterOptions,
    HeadOptions,
    ServerOptions,
)

app = new_app("Draftwire's draft service, which guesses the target's next tokens.")


@dataclass(frozen=True)
class TargetChoice:
    target_model: str | None = flag(None, "The target that a draft head is for. Default: the one that it names.")
    target_revision: str | None = flag(None, "That target's revision.")


@dataclass(frozen=True)
class DraftOptions:
    model: str = flag(DEFAULT_DRAFT, "A draft model or head, as a hub name or a folder; or suffix.")
    listen: str = flag(DRAFT_ADDRESS, "The gRPC address.")
    metrics_listen: str | None = flag(None, "An HTTP address for Prometheus metrics.")
    target: TargetChoice = field(default_factory=TargetChoice)
    device: DeviceOptions = field(default_factory=DeviceOptions)
    capacity: CapacityOptions = field(default_factory=CapacityOptions)
    drafter: DrafterOptions = field(default_factory=DrafterOptions)
    server: ServerOptions = field(default_factory=ServerOptions)


@dataclass(frozen=True)
class TrainOptions:
    target_model: str | None = flag(None, "The model to draft for, as a hub name or a folder. Required.")
    output: str | None = flag(None, "The folder for the head. An interrupted run there is resumed. Required.")
    method: Literal["eagle3", "medusa"] = flag("eagle3", "The kind of head.")
    prompts: str | None = flag(None, "JSONL, or a prompt on each line. Default: the target invents them.")
    minutes: float = flag(30.0, "The time for everything, over all attempts.")
    max_texts: int | None = flag(None, "Stop writing at this many texts, if there is time left.", min=2)
    max_epochs: int = flag(20, "Stop training after this many passes over them, if there is time left.", min=1)
    max_disk_gb: float = flag(20.0, "Stop writing when the texts' hidden states take this much.")
    max_model_len: int = flag(512, "The longest text: up to half is the prompt, and half the answer.", min=16)
    draft_vocab_size: int = flag(8192, "The head guesses among this many of the commonest tokens.", min=2)
    seed: int = flag(0, "Decides the texts and the first weights.", min=0, max=(1 << 32) - 1)
    target_revision: str | None = flag(None, "The target's branch, tag or commit on the Hub.")
    device: str = flag("auto", "cpu, cuda, cuda:1, mps or another torch device; auto is the best present.")
    quantization: Literal["none", "int8", "int4"] = flag("none", "Of the target while it writes, on the CPU.")
    threads: int | None = flag(None, "CPU threads. Default: one for each core.", min=1, max=1024)
    max_num_seqs: int = flag(64, "The most texts that are written at once.", min=1)


@app.command()
@with_groups
def serve(options: DraftOptions) -> None:
    """Serve a drafter over gRPC."""
    from draft_service.server import serve_drafter
    from draftwire.program import run_server
    from draftwire.ranks import is_follower

    if is_follower(options.device):
        from draftwire.engine.parallel.follower import follow

        follow(options.model, options.device, options.capacity, drafter=True)
    run_server("draft", options.server, lambda reporter: serve_drafter(options, reporter))


@app.command("compile")
@with_groups
def compile_for_neuron(options: DraftOptions) -> None:
    """Compile a draft model for AWS Neuron as serve would with the same flags, and print the folder."""
    from draftwire.engine.neuron.loading import compile_command

    compile_command(options.model, options.device, options.capacity, drafter=True)


@app.command()
@with_groups
def inspect(
    path: Annotated[str, typer.Argument(help="A hub name, a folder, or a config.json alone.")],
    target: TargetChoice,
    overrides: HeadOptions,
    revision: Annotated[str | None, typer.Option(envvar="DRAFTWIRE_REVISION", help="Its revision on the Hub.")] = None,
) -> None:
    """Say what a draft checkpoint is, and what it needs from its target."""
    from draft_service import inspection
    from draftwire.program import errors_as_exit
    from draftwire.reporting import Reporter, configure_logging

    configure_logging("draft", "info")
    with errors_as_exit(reporter := Reporter()):
        facts = inspection.inspect(path, revision, target, overrides, reporter.progress)
    for label, text in facts:
        print(f"{label + ':':<12}{text}")


@app.command()
@with_groups
def train(options: TrainOptions) -> None:
    """Train an EAGLE-3 or Medusa head for a target, on text that the target writes."""
    started = time.monotonic()  # importing torch takes seconds of the budget
    # Torch's idle threads spin, which slows a step several times over when another program wants the cores.
    os.environ.setdefault("GOMP_SPINCOUNT", "10000")
    from draft_service.training.command import train_head
    from draftwire.program import errors_as_exit
    from draftwire.reporting import Reporter, configure_logging

    configure_logging("train", "info")
    with errors_as_exit(reporter := Reporter()):
        acceptance = train_head(options, reporter, started)
    print(f"Saved the head in {options.output}. Held out, {acceptance}")


def main() -> None:
    app(prog_name="draftwire-draft")
