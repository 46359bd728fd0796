"""The HTTP response that generates while it is being sent."""

import asyncio
from collections.abc import AsyncGenerator, Coroutine, Sequence
from contextlib import aclosing
from dataclasses import replace
from functools import partial
from typing import Any

import fastapi
from fastapi.responses import JSONResponse, Response
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from draftwire.errors import DraftwireError
from draftwire.generation import Chunk
from draftwire.process.telemetry.request_ids import REQUEST_ID, request_id_in
from draftwire.process.telemetry.spans import Span
from orchestrator.api.body_budget import HeldBody
from orchestrator.api.dialects import Reply, dialect_of
from orchestrator.api.endpoints import ENDPOINTS, Exchange
from orchestrator.api.event_stream import EventStream
from orchestrator.api.request_size import require_size
from orchestrator.orchestrator import Orchestrator
from orchestrator.request_record import observed_request


class Generation(Response):
    """Stops when the client goes away."""

    def __init__(self, orchestrator: Orchestrator, path: str, request: fastapi.Request) -> None:
        super().__init__()
        self._orchestrator = orchestrator
        self._endpoint, self._dialect = ENDPOINTS[path], dialect_of(path)
        self._request = request
        given = request_id_in(request.headers)
        self._reply_id = self._endpoint.reply_id(given)
        self._name = given or self._reply_id
        self._events: EventStream | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            with observed_request(self._name, self._request.headers, self._orchestrator.metrics) as span:
                exchange = await self._read()
                await _unless_disconnected(self._respond(exchange, span, send), receive)
        except ConnectionAbortedError:
            pass
        except DraftwireError as error:
            if self._events and self._events.started:
                await self._events.send_error(error)
            else:
                await self._send_whole(self._dialect.error_response(error), send)

    async def _read(self) -> Exchange:
        """A function of its own, so that a queued request does not keep its raw bytes too."""
        return await asyncio.to_thread(self._endpoint.read, await read_body(self._request), self._reply_id)

    async def _respond(self, exchange: Exchange, span: Span, send: Send) -> None:
        reply = exchange.reply
        requests = [replace(each, client=self._request.state.client) for each in exchange.requests]
        generate = partial(self._orchestrator.generate, requests, self._name, reply.set_model, span)
        if exchange.body.stream:
            self._events = EventStream(self._dialect, reply, self._name, send)
            async with aclosing(generate(on_admitted=self._events.admitted)) as chunks:
                await self._events.send_all(chunks)
        else:
            async with aclosing(generate()) as chunks:
                response = await asyncio.to_thread(_whole, reply, [each async for each in chunks])
            await self._send_whole(response, send)

    async def _send_whole(self, response: Response, send: Send) -> None:
        response.headers[REQUEST_ID] = self._name
        await response(self._request.scope, self._request.receive, send)


async def read_body(request: fastapi.Request) -> bytes:
    require_size(int(request.headers.get("content-length", 0)))
    held: HeldBody = request.state.body

    async def parts() -> AsyncGenerator[bytes]:
        async for part in request.stream():
            require_size(held.size + len(part))
            yield part

    try:
        return await held.read(parts())
    except ClientDisconnect:
        raise ConnectionAbortedError from None


def _whole(reply: Reply, chunks: Sequence[Chunk]) -> Response:
    return JSONResponse(reply.whole(chunks))


async def _unless_disconnected(responding: Coroutine[Any, Any, None], receive: Receive) -> None:
    async def disconnection() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass

    response, listener = asyncio.create_task(responding), asyncio.create_task(disconnection())
    try:
        await asyncio.wait([response, listener], return_when=asyncio.FIRST_COMPLETED)
        if not response.done():
            raise ConnectionAbortedError
        response.result()
    finally:
        response.cancel()
        listener.cancel()
