"""The HTTP port, and what happens to a request before and after its route."""

import asyncio
import math

from starlette.datastructures import Headers
from starlette.types import Message, Receive, Scope, Send

from draftwire.errors import UnavailableError
from draftwire.limits import MAX_HTTP_CONNECTIONS
from draftwire.process.open_files import share_of_open_files
from draftwire.rpc.address import Address
from draftwire.rpc.listener import Listener
from draftwire.rpc.security import warn_if_exposed
from orchestrator.api.access import Access, ForbiddenError
from orchestrator.api.body_budget import BodyBudget
from orchestrator.api.dialects import dialect_of
from orchestrator.api.http_app import build_app
from orchestrator.orchestrator import Orchestrator


class HttpServer:
    def __init__(self, orchestrator: Orchestrator, listen: str, bodies: BodyBudget) -> None:
        options = orchestrator.options
        tls, address = options.server.tls, Address.parse(listen)
        self._app = build_app(orchestrator)
        self._access = Access(options.front, address)
        self._bodies = bodies
        choices = options.services.max_num_seqs + options.front.max_num_queued
        self._listener = Listener(
            self._handle,
            address,
            tls,
            max_connections=min(MAX_HTTP_CONNECTIONS + choices, share_of_open_files(1 / 2)),
            drain_seconds=math.ceil(options.server.drain_seconds),
        )
        warn_if_exposed(self._listener.address, tls, options.front.api_keys())
        self.url = f"{'https' if tls.ssl_certfile else 'http'}://{self._listener.address}"

    async def drain(self) -> None:
        await self._listener.drain()

    async def _handle(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Gives the request's `state` its `client`, and the `body` that counts against that client."""
        headers, state = Headers(scope=scope), scope["state"]
        try:
            self._access.refuse_foreign_pages(headers)
        except ForbiddenError as error:
            await dialect_of(scope["path"]).error_response(error)(scope, receive, send)
            return
        state["client"] = self._access.client(headers, state["certificate"], state["host"])
        with self._bodies.holding(state["client"] or "") as state["body"]:
            await self._route(scope, receive, send)

    async def _route(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Tells a client if the drain runs out of time. uvicorn would answer 500, or cut the stream without a word."""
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
