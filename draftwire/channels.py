"""gRPC channels that notice a dead peer and come back quickly."""

from typing import Any

import grpc

from draftwire.errors import DraftwireError, UnavailableError, error_for_status
from draftwire.limits import MAX_MESSAGE_BYTES
from draftwire.security import ClientTls

# A peer that is frozen or cut off is given up within the sum of the first two.
KEEPALIVE = (
    ("grpc.keepalive_time_ms", 2000),
    ("grpc.keepalive_timeout_ms", 5000),
    ("grpc.http2.ping_timeout_ms", 5000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.keepalive_permit_without_calls", 1),
)

_OPTIONS = (
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
    ("grpc.min_reconnect_backoff_ms", 5000),  # despite its name, the time allowed for connecting
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.enable_http_proxy", 0),
)


def open_channel(api: Any, address: str, tls: ClientTls | None, *options: tuple[str, int | str]) -> Any:
    """`api` is `grpc` or `grpc.aio`."""
    if tls:
        return api.secure_channel(address, tls.credentials(), (*_OPTIONS, *options))
    return api.insecure_channel(address, (*_OPTIONS, *options))


def error_from_rpc(error: grpc.RpcError, address: str) -> DraftwireError:
    details = error.details() or error.code().name
    if error.code() == grpc.StatusCode.UNAVAILABLE and ("failed to connect" in details or "resolving" in details):
        cause = "its name does not resolve" if "resolving" in details else details.rpartition(": ")[2]
        return UnavailableError(f"cannot reach {address}: {cause}")
    return error_for_status(error.code().name, details)
