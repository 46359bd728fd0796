"""gRPC channels that notice a dead peer and come back quickly."""

from typing import Any

import grpc

from draftwire.errors import DraftwireError, UnavailableError, error_for_status
from draftwire.limits import MAX_MESSAGE_BYTES
from draftwire.rpc.security import ClientTls

# A peer that is frozen or cut off is given up within the sum of the first two.
KEEPALIVE = (
    ("grpc.keepalive_time_ms", 2000),
    ("grpc.keepalive_timeout_ms", 5000),
    ("grpc.http2.ping_timeout_ms", 5000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.keepalive_permit_without_calls", 1),
)

# A trailer on every error status that a service chose, as opposed to one that the transport made up.
OWN_STATUS = ("draftwire-status", "1")

DRAINING = "it is shutting down"
LOADING = "it is loading its model"
FAILED_TO_START = "it failed to start: "  # and then the reason

_OPTIONS = (
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
    ("grpc.min_reconnect_backoff_ms", 5000),  # despite its name, the time allowed for connecting
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.enable_http_proxy", 0),
)

# What gRPC's words for a failed connection mean.
_CAUSES = {
    "resolving": "its name does not resolve",
    "CERTIFICATE_VERIFY_FAILED": "its TLS certificate has expired or is not from a trusted authority",
    "Hostname Verification": "its TLS certificate is for another name",
    "WRONG_VERSION_NUMBER": "it does not use TLS",
    "handshaker shutdown": "it does not answer",
    "Socket closed": "it closed the connection, as it would if it wanted TLS or a client certificate",
}

# And its words for a stream that ended while its peer lived: never reached, frozen or cut off, or shut down in order.
_NO_DEATH = ("failed to connect", "ping timeout", "timed out", "Cancelling all calls", DRAINING)


def is_death(status: str, details: str) -> bool:
    """Whether the peer of a lost stream may have failed because of that stream."""
    return status != "FAILED_PRECONDITION" and not any(sign in details for sign in _NO_DEATH)


def open_channel(api: Any, address: str, tls: ClientTls | None, *options: tuple[str, int | str]) -> Any:
    """`api` is `grpc` or `grpc.aio`."""
    if tls:
        return api.secure_channel(address, tls.credentials(), (*_OPTIONS, *options))
    return api.insecure_channel(address, (*_OPTIONS, *options))


def error_from_rpc(error: grpc.RpcError, address: str) -> DraftwireError:
    details = error.details() or error.code().name
    if error.code() == grpc.StatusCode.UNAVAILABLE and ("failed to connect" in details or "resolving" in details):
        known = (cause for sign, cause in _CAUSES.items() if sign in details)
        cause = next(known, details.removesuffix(": OK").rpartition(": ")[2])
        return UnavailableError(f"cannot reach {address}: {cause}")
    return error_for_status(error.code().name, details)
