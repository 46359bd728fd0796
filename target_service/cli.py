"""The draftwire-target command."""

from dataclasses import dataclass, field

from draftwire.flags import flag, new_app, with_groups
from draftwire.options import (
    DEFAULT_TARGET,
    TARGET_ADDRESS,
    CapacityOptions,
    DeviceOptions,
    ServerOptions,
    VerifyOptions,
)

app = new_app("Draftwire's target service, which verifies proposals with the large model.")


@dataclass(frozen=True)
class TargetOptions:
    model: str = flag(DEFAULT_TARGET, "A hub name or a folder.")
    listen: str = flag(TARGET_ADDRESS, "The gRPC address.")
    metrics_listen: str | None = flag(None, "An HTTP address for Prometheus metrics.")
    device: DeviceOptions = field(default_factory=DeviceOptions)
    capacity: CapacityOptions = field(default_factory=CapacityOptions)
    verify: VerifyOptions = field(default_factory=VerifyOptions)
    server: ServerOptions = field(default_factory=ServerOptions)


@app.command()
@with_groups
def serve(options: TargetOptions) -> None:
    """Serve a target model over gRPC."""
    from draftwire.program import run_server
    from draftwire.ranks import is_follower
    from target_service.server import serve_target

    if is_follower(options.device):
        from draftwire.engine.parallel.follower import follow

        follow(options.model, options.device, options.capacity, drafter=False)
    run_server("target", options.server, lambda reporter: serve_target(options, reporter))


@app.command("compile")
@with_groups
def compile_for_neuron(options: TargetOptions) -> None:
    """Compile for AWS Neuron what serve would with the same flags, and print the folder."""
    from draftwire.engine.neuron.loading import compile_command

    compile_command(options.model, options.device, options.capacity, options.verify.max_speculative_tokens)


def main() -> None:
    app(prog_name="draftwire-target")
