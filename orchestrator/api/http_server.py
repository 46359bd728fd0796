"""uvicorn, inside the orchestrator's event loop."""

import asyncio
import math
import socket
import ssl
from collections.abc import Iterator
from contextlib import contextmanager

import uvicorn
from fastapi import FastAPI
from starlette.types import Message, Receive, Scope, Send

from draftwire.errors import UnavailableError
from draftwire.rpc.address import Address
from draftwire.rpc.security import warn_if_exposed
from orchestrator.api.dialects import dialect_of
from orchestrator.api.http_app import build_app
from orchestrator.orchestrator import Orchestrator


class _Uvicorn(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # signals are the program's to handle


class _Interruptible:
    """Tells a client that the drain ran out of time. uvicorn would answer 500, or cut the stream without a word."""

    def __init__(self, app: FastAPI) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        last: Message = {}

        async def note_and_send(message: Message) -> None:
            nonlocal last
            await send(last := message)

        try:
            await self._app(scope, receive, note_and_send)
        except asyncio.CancelledError:
            dialect, error = dialect_of(scope["path"]), UnavailableError("the server is shutting down")
            if not last:
                await dialect.error_response(error)(scope, receive, send)
            elif last.get("more_body"):  # only event streams come in parts
                await send(
                    {"type": "http.response.body", "body": dialect.encode([dialect.error_body(error)], last=True)}
                )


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
            _Interruptible(build_app(orchestrator)),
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
        if interrupted := self._server.server_state.tasks:
            await asyncio.wait(interrupted, timeout=1)
        self._socket.close()
