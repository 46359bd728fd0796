"""A gRPC server as all three programs run it: health, reflection, TLS, clear errors and draining."""

import logging
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from typing import Any

import grpc
from grpc_health.v1 import _async as health
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from draftwire import limits
from draftwire.errors import ConfigError, DraftwireError, status_details
from draftwire.process.open_files import share_of_open_files
from draftwire.process.options import ServerOptions
from draftwire.rpc.address import Address
from draftwire.rpc.channels import OWN_STATUS
from draftwire.rpc.security import ApiKeyInterceptor, server_credentials, warn_if_exposed

log = logging.getLogger(__name__)

Context = grpc.aio.ServicerContext[Any, Any]


def _options(share_of_files: float) -> list[tuple[str, int]]:
    return [
        ("grpc.so_reuseport", 0),  # or a second server on a port would silently get half of the first one's calls
        ("grpc.http2.min_ping_interval_without_data_ms", 500),
        ("grpc.http2.max_ping_strikes", 0),
        ("grpc.keepalive_permit_without_calls", 1),
        ("grpc.server_handshake_timeout_ms", int(1e3 * limits.HEADER_SECONDS)),
        ("grpc.max_allowed_incoming_connections", share_of_open_files(share_of_files)),
    ]


class GrpcServer:
    """Listens from the start, so that a port in use is found before a model is loaded."""

    def __init__(
        self,
        service: str,
        listen: str,
        options: ServerOptions,
        grpc_options: Sequence[tuple[str, int]],
        api_keys: Sequence[str] = (),
    ) -> None:
        logging.getLogger("grpc._cython.cygrpc").addFilter(_is_worth_logging)
        self.draining = False
        self.services = [service, "grpc.health.v1.Health", reflection.SERVICE_NAME]  # for reflection to list
        self._service = service
        self._drain_seconds = options.drain_seconds
        self._health = health.HealthServicer()
        interceptors = [ApiKeyInterceptor(api_keys)] if api_keys else []
        self.grpc = grpc.aio.server(interceptors=interceptors, options=(*_options(1 / 4), *grpc_options))
        self.address = _bind(self.grpc, listen, server_credentials(options.tls))
        warn_if_exposed(self.address, options.tls, api_keys)
        self._servers = [self.grpc]
        if options.health_listen:
            self._servers.append(grpc.aio.server(options=_options(1 / 16)))
            _bind(self._servers[-1], options.health_listen, None)
        for server in self._servers:
            health_pb2_grpc.add_HealthServicer_to_server(self._health, server)

    async def start(self) -> None:
        reflection.enable_server_reflection(self.services, self.grpc)
        await self.set_serving(False)
        for server in self._servers:
            await server.start()

    async def set_serving(self, serving: bool) -> None:
        statuses = health_pb2.HealthCheckResponse
        for name in ("", self._service):
            await self._health.set(name, statuses.SERVING if serving else statuses.NOT_SERVING)
        await self._health.set("liveness", statuses.SERVING)

    async def drain(self) -> None:
        """Refuse new calls, and give the open ones time to finish."""
        self.draining = True
        await self._health.enter_graceful_shutdown()
        for server in self._servers:
            await server.stop(self._drain_seconds if server is self.grpc else 0)


def _is_worth_logging(record: logging.LogRecord) -> bool:
    """A send can fail just before gRPC learns that its caller has left, and gRPC then logs it with a traceback.

    A handler cannot catch them all: gRPC sends the last reply and the status itself.
    """
    error = record.exc_info and record.exc_info[1]
    return not (isinstance(error, grpc.aio.InternalError) and str(error).startswith('Failed "execute_batch"'))


def _bind(server: grpc.aio.Server, listen: str, credentials: grpc.ServerCredentials | None) -> Address:
    address = Address.parse(listen)
    address.listen().close()  # gRPC does not say why it cannot bind
    try:
        port = (
            server.add_secure_port(str(address), credentials) if credentials else server.add_insecure_port(str(address))
        )
    except RuntimeError:
        raise ConfigError(f"cannot listen on {address}") from None
    return Address(address.host, port)


@asynccontextmanager
async def errors_as_status(context: Context) -> AsyncIterator[None]:
    try:
        yield
    except DraftwireError as error:
        await context.abort(grpc.StatusCode[error.status], status_details(error), (OWN_STATUS,))
    except (grpc.aio.BaseError, grpc.RpcError):
        raise
    except Exception as error:
        log.exception("an RPC failed")
        await context.abort(grpc.StatusCode.INTERNAL, f"internal error: {type(error).__name__}", (OWN_STATUS,))
