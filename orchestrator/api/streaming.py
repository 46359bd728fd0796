"""The HTTP response that generates while it is being sent."""

import asyncio
from collections.abc import AsyncGenerator, Coroutine, Sequence
from contextlib import aclosing
from dataclasses import replace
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
from orchestrator.api.endpoints import ENDPOINTS, Exchange, require_size
from orchestrator.orchestrator import Orchestrator
from orchestrator.request_record import observed_request


class Generation(Response):
    """Stops when the client goes away.

    The status waits for the first chunk, so that whatever the target refuses is still a proper HTTP error.
    """

    def __init__(self, orchestrator: Orchestrator, path: str, request: fastapi.Request) -> None:
        super().__init__()
        self._orchestrator = orchestrator
        self._endpoint, self._dialect = ENDPOINTS[path], dialect_of(path)
        self._request = request
        given = request_id_in(request.headers)
        self._reply_id = self._endpoint.reply_id(given)
        self._name = given or self._reply_id
        self._streaming = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            with observed_request(self._name, self._request.headers, self._orchestrator.metrics) as span:
                exchange = await self._read()
                self._orchestrator.require_model(exchange.body.model)
                await _unless_disconnected(self._respond(exchange, span, send), receive)
        except ConnectionAbortedError:
            pass
        except DraftwireError as error:
            if self._streaming:
                await send(_part(self._dialect.encode([self._dialect.error_body(error)], last=True), more=False))
            else:
                await self._send_whole(self._dialect.error_response(error), send)

    async def _read(self) -> Exchange:
        """A function of its own, so that a queued request does not keep its raw bytes too."""
        return await asyncio.to_thread(self._endpoint.read, await read_body(self._request), self._reply_id)

    async def _respond(self, exchange: Exchange, span: Span, send: Send) -> None:
        reply = exchange.reply
        requests = [replace(each, client=self._request.state.client) for each in exchange.requests]
        chunks = self._orchestrator.generate(requests, self._name, reply.set_model, span)
        async with aclosing(chunks):
            if exchange.body.stream:
                await self._send_events(reply, chunks, send)
            else:
                await self._send_whole(await asyncio.to_thread(_whole, reply, [each async for each in chunks]), send)

    async def _send_whole(self, response: Response, send: Send) -> None:
        response.headers[REQUEST_ID] = self._name
        await response(self._request.scope, self._request.receive, send)

    async def _send_events(self, reply: Reply, chunks: AsyncGenerator[Chunk], send: Send) -> None:
        def encode(chunk: Chunk) -> bytes:
            return self._dialect.encode(reply.events(chunk))

        headers = {"content-type": "text/event-stream", "cache-control": "no-cache", REQUEST_ID: self._name}
        encoded = [(name.encode(), value.encode()) for name, value in headers.items()]
        async for chunk in chunks:
            if not self._streaming:
                self._streaming = True
                await send({"type": "http.response.start", "status": 200, "headers": encoded})
            body = await asyncio.to_thread(encode, chunk) if chunk.echo else encode(chunk)  # a prompt can be long
            await send(_part(body, more=True))
        await send(_part(self._dialect.encode(reply.last_events(), last=True), more=False))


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


def _part(body: bytes, more: bool) -> dict[str, Any]:
    return {"type": "http.response.body", "body": body, "more_body": more}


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
