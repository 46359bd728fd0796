"""The draftwire-draft command."""

from dataclasses import dataclass, field
from typing import Annotated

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


def main() -> None:
    app(prog_name="draftwire-draft")
