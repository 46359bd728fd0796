"""uvicorn, inside the orchestrator's event loop."""

import asyncio
import math
import socket
import ssl
from collections.abc import Iterator
from contextlib import contextmanager

import uvicorn

from draftwire.address import Address
from draftwire.security import warn_if_exposed
from orchestrator.api.http_app import build_app
from orchestrator.orchestrator import Orchestrator


class _Uvicorn(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # signals are the program's to handle


class HttpServer:
    def __init__(self, orchestrator: Orchestrator, listen: str) -> None:
        options = orchestrator.options
        tls, address = options.server.tls, Address.parse(listen)
        self._socket = address.listen()
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or a chunk may wait 40 ms for an ACK
        address = Address(address.host, self._socket.getsockname()[1])
        warn_if_exposed(address, tls, options.front.api_key)
        self.url = f"{'https' if tls.ssl_certfile else 'http'}://{address}"
        config = uvicorn.Config(
            build_app(orchestrator),
            log_config=None,
            access_log=False,
            lifespan="off",
            ws="none",
            timeout_keep_alive=75,  # longer than clients and proxies keep an idle connection
            timeout_graceful_shutdown=math.ceil(options.server.drain_seconds),
            ssl_certfile=tls.ssl_certfile,
            ssl_keyfile=tls.ssl_keyfile,
            ssl_ca_certs=tls.ssl_ca_certs,
            ssl_cert_reqs=ssl.CERT_REQUIRED if tls.ssl_ca_certs else ssl.CERT_NONE,
        )
        self._server = _Uvicorn(config)
        self._task = asyncio.create_task(self._server.serve([self._socket]))

    async def drain(self) -> None:
        self._server.should_exit = True
        await self._task
        self._socket.close()
