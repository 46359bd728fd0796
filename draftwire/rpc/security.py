"""TLS credentials, and API keys."""

import hmac
import logging
import ssl
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import grpc

from draftwire.errors import ConfigError
from draftwire.process.options import TlsOptions
from draftwire.rpc.address import Address

log = logging.getLogger(__name__)

WRONG_KEY = "a valid API key is needed, as 'Authorization: Bearer KEY'"


@dataclass(frozen=True)
class ClientTls:
    """PEM files. Without `ca_certs`, the server's certificate must come from a public authority."""

    ca_certs: str | None = None
    certfile: str | None = None
    keyfile: str | None = None

    def credentials(self) -> grpc.ChannelCredentials:
        _check(self.certfile, self.keyfile, self.ca_certs)
        return grpc.ssl_channel_credentials(_read(self.ca_certs), _read(self.keyfile), _read(self.certfile))


def server_credentials(tls: TlsOptions) -> grpc.ServerCredentials | None:
    _check(tls.ssl_certfile, tls.ssl_keyfile, tls.ssl_ca_certs)
    key, certificate, authorities = _read(tls.ssl_keyfile), _read(tls.ssl_certfile), _read(tls.ssl_ca_certs)
    if key and certificate:
        return grpc.ssl_server_credentials([(key, certificate)], authorities, authorities is not None)
    if authorities:
        raise ConfigError("--ssl-ca-certs needs --ssl-certfile and --ssl-keyfile")
    return None


def warn_if_exposed(address: Address, tls: TlsOptions, api_keys: Sequence[str] = ()) -> None:
    lacks = ["TLS"] * (not tls.ssl_certfile) + ["client authentication"] * (not tls.ssl_ca_certs and not api_keys)
    if lacks and not address.is_loopback:
        log.warning("%s can be reached from other hosts, and has no %s", address, " and no ".join(lacks))


def presented_key(authorization: str | bytes, api_keys: Sequence[str]) -> str | None:
    """The one of `api_keys` that an Authorization header holds."""
    given = authorization.encode() if isinstance(authorization, str) else authorization
    if given[:7].lower() != b"bearer ":
        return None
    return next((key for key in api_keys if hmac.compare_digest(given[7:], key.encode())), None)


class ApiKeyInterceptor(grpc.aio.ServerInterceptor):
    """Refuses every RPC but health checks unless it carries a key."""

    def __init__(self, api_keys: Sequence[str]) -> None:
        self._api_keys = api_keys

    async def intercept_service(
        self, continuation: Callable[[grpc.HandlerCallDetails], Awaitable[Any]], details: grpc.HandlerCallDetails
    ) -> Any:
        authorization = dict(details.invocation_metadata or ()).get("authorization", "")
        if details.method.startswith("/grpc.health.v1.Health/") or presented_key(authorization, self._api_keys):
            return await continuation(details)

        async def refuse(requests: object, context: grpc.aio.ServicerContext[Any, Any]) -> None:
            await context.abort(grpc.StatusCode.UNAUTHENTICATED, WRONG_KEY)

        return grpc.stream_stream_rpc_method_handler(refuse)


def _read(path: str | None) -> bytes | None:
    return Path(path).read_bytes() if path else None


def _check(certfile: str | None, keyfile: str | None, ca_certs: str | None) -> None:
    """gRPC would take bad files in silence, and then fail every handshake."""
    if bool(certfile) != bool(keyfile):
        raise ConfigError("a TLS certificate and its key must be given together")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    files = f"{certfile} and {keyfile}"
    try:
        if certfile:
            context.load_cert_chain(certfile, keyfile, password="")
        if ca_certs:
            files = ca_certs
            context.load_verify_locations(ca_certs)
    except OSError as error:
        raise ConfigError(f"cannot use {files} for TLS: {error.strerror}") from None
