"""The target service's flags."""

from dataclasses import dataclass, field

from draftwire.process.flags import flag
from draftwire.process.options import (
    DEFAULT_TARGET,
    TARGET_ADDRESS,
    CapacityOptions,
    DeviceOptions,
    ServerOptions,
    VerifyOptions,
)


@dataclass(frozen=True)
class TargetOptions:
    model: str = flag(DEFAULT_TARGET, "A hub name or a folder.")
    listen: str = flag(TARGET_ADDRESS, "The gRPC address.")
    metrics_listen: str | None = flag(None, "An HTTP address for Prometheus metrics.")
    device: DeviceOptions = field(default_factory=DeviceOptions)
    capacity: CapacityOptions = field(default_factory=CapacityOptions)
    verify: VerifyOptions = field(default_factory=VerifyOptions)
    server: ServerOptions = field(default_factory=ServerOptions)
