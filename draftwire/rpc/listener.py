"""Accepts an HTTP port's connections, so that no client can hold them all, or hold one for nothing."""

import asyncio
import socket
import ssl
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.h11_impl import H11Protocol

from draftwire import limits
from draftwire.process.options import TlsOptions
from draftwire.rpc.address import Address
from draftwire.rpc.identity import canonical_host


class _Uvicorn(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # signals are the program's to handle


class Listener:
    """Serves an ASGI app in the running event loop. A request's `state` has its client's `host` and `certificate`.

    uvicorn would accept without limit, and hears of a TLS connection only once its handshake is done.
    """

    def __init__(
        self, app: ASGIApp, address: Address, tls: TlsOptions, *, max_connections: int, drain_seconds: int
    ) -> None:
        config = uvicorn.Config(
            app,
            interface="asgi3",
            log_config=None,
            access_log=False,
            lifespan="off",
            ws="none",
            proxy_headers=False,  # a client can write anything in X-Forwarded-For
            timeout_keep_alive=limits.IDLE_SECONDS,
            timeout_graceful_shutdown=drain_seconds,
            ssl_certfile=tls.ssl_certfile,
            ssl_keyfile=tls.ssl_keyfile,
            ssl_ca_certs=tls.ssl_ca_certs,
            ssl_cert_reqs=ssl.CERT_REQUIRED if tls.ssl_ca_certs else ssl.CERT_NONE,
        )
        config.load()
        self._server = _Uvicorn(config)
        self._connections = _Connections(max_connections)
        self._handshakes: set[asyncio.Task[None]] = set()
        self._socket = address.listen()
        self._socket.setblocking(False)
        self.address = Address(address.host, self._socket.getsockname()[1])
        self._serving = asyncio.create_task(self._server.serve(sockets=[]))
        self._accepting = asyncio.create_task(self._accept())

    async def drain(self) -> None:
        """Refuse new connections, and give the open requests time to finish."""
        unopened = [self._accepting, *self._handshakes]
        for task in unopened:
            task.cancel()
        await asyncio.wait(unopened)
        self._socket.close()
        self._server.should_exit = True
        await self._serving
        if interrupted := self._server.server_state.tasks:
            await asyncio.wait(interrupted, timeout=1)

    async def _accept(self) -> None:
        while True:
            try:
                accepted, peer = await asyncio.get_running_loop().sock_accept(self._socket)
            except OSError:  # the client has left already, or the process is out of file descriptors
                await asyncio.sleep(0.01)
                continue
            connection = _Connection(self._server, self._connections, accepted, canonical_host(peer[0]))
            self._connections.add(connection)
            handshake = asyncio.create_task(connection.open())
            self._handshakes.add(handshake)
            handshake.add_done_callback(self._handshakes.discard)
            await asyncio.sleep(0)  # accepting never waits during a flood, and would starve the streams


class _Connection(H11Protocol):
    """Has a deadline from its start, or from a later request's first byte, until that request's headers are in."""

    def __init__(self, server: uvicorn.Server, connections: "_Connections", accepted: socket.socket, host: str) -> None:
        self._state: dict[str, Any] = {"host": host, "certificate": None}
        super().__init__(server.config, server.server_state, self._state)
        self.host = host
        self._all = connections
        self._socket = accepted
        self._header_timer: asyncio.TimerHandle | None = self.loop.call_later(limits.HEADER_SECONDS, self.drop)

    @property
    def has_request(self) -> bool:
        return self.cycle is not None and not self.cycle.response_complete

    @property
    def waits_for_client(self) -> bool:
        return not self.has_request or self.cycle.more_body

    async def open(self) -> None:
        try:
            self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or a chunk may wait 40 ms for an ACK
            await self.loop.connect_accepted_socket(lambda: self, self._socket, ssl=self.config.ssl)
        except OSError:  # a failed handshake, after which `connection_lost` is not called
            self._forget()

    def drop(self) -> None:
        self._forget()
        if self.transport:
            self.transport.abort()
        else:
            with suppress(OSError):
                self._socket.shutdown(socket.SHUT_RDWR)  # which fails the handshake

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        if tls := transport.get_extra_info("ssl_object"):
            self._state["certificate"] = tls.getpeercert(binary_form=True)

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        self._all.heard_from(self)
        if self.has_request:
            self._stop_header_timer()
        elif not self._header_timer:
            self._header_timer = self.loop.call_later(limits.HEADER_SECONDS, self.drop)

    def connection_lost(self, exc: Exception | None) -> None:
        self._forget()
        super().connection_lost(exc)

    def _forget(self) -> None:
        self._stop_header_timer()
        self._all.discard(self)

    def _stop_header_timer(self) -> None:
        if self._header_timer:
            self._header_timer.cancel()
            self._header_timer = None


class _Connections:
    """Past the limit, a new connection displaces one from the address that has the most."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._count = 0
        self._by_host: dict[str, dict[_Connection, None]] = {}  # ordered sets, the longest silent first

    def add(self, connection: _Connection) -> None:
        self._by_host.setdefault(connection.host, {})[connection] = None
        self._count += 1
        if self._count > self._limit:
            most = max(self._by_host.values(), key=len)
            idle = (each for each in most if each.waits_for_client)
            next(idle, next(reversed(most))).drop()  # of those that are being answered, the latest loses least

    def heard_from(self, connection: _Connection) -> None:
        own = self._by_host.get(connection.host, {})
        if connection in own:
            own[connection] = own.pop(connection)

    def discard(self, connection: _Connection) -> None:
        own = self._by_host.get(connection.host, {})
        if connection in own:
            del own[connection]
            self._count -= 1
            if not own:
                del self._by_host[connection.host]
