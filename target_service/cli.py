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
    from target_service.server import serve_target

    run_server("target", options.server, lambda reporter: serve_target(options, reporter))


def main() -> None:
    app(prog_name="draftwire-target")
