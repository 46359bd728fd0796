"""The target service's flags."""

from dataclasses import dataclass, field

from draftwire.process.flags import commas_in_environment, flag
from draftwire.process.options import (
    DEFAULT_TARGET,
    TARGET_ADDRESS,
    CapacityOptions,
    DeviceOptions,
    ImageOptions,
    ServerOptions,
    VerifyOptions,
)


@dataclass(frozen=True)
class TargetServerOptions(ServerOptions):
    # The last replica of a model that is being replaced is the only place where its streams can finish.
    drain_seconds: float = flag(600.0, "How long SIGTERM waits for open streams.", min=0)


@dataclass(frozen=True)
class TargetOptions:
    model: str = flag(DEFAULT_TARGET, "A hub name, a folder, a GGUF file, or a repository's GGUF such as repo:Q4_K_M.")
    served_model_name: list[str] | None = flag(
        None,
        "Its name for clients, which a rollout keeps. May be repeated; replies give the first. Default: --model.",
        metavar="NAME",
        callback=commas_in_environment,
    )
    listen: str = flag(TARGET_ADDRESS, "The gRPC address.")
    metrics_listen: str | None = flag(None, "An HTTP address for Prometheus metrics.")
    device: DeviceOptions = field(default_factory=DeviceOptions)
    capacity: CapacityOptions = field(default_factory=CapacityOptions)
    verify: VerifyOptions = field(default_factory=VerifyOptions)
    images: ImageOptions = field(default_factory=ImageOptions)
    server: TargetServerOptions = field(default_factory=TargetServerOptions)

    def served_names(self) -> tuple[str, ...]:
        return tuple(name for name in self.served_model_name or () if name)
