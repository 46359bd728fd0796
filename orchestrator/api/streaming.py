"""The HTTP response that generates while it is being sent."""

import asyncio
from collections.abc import AsyncGenerator, Coroutine, Sequence
from contextlib import aclosing
from typing import Any

from fastapi.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from draftwire.errors import DraftwireError
from draftwire.generation import Chunk, Request
from orchestrator.api.dialects import Reply, dialect_of
from orchestrator.orchestrator import Orchestrator


class Generation(Response):
    """Stops when the client goes away.

    The status waits for the first chunk, so that whatever the target refuses is still a proper HTTP error.
    """

    def __init__(self, orchestrator: Orchestrator, requests: Sequence[Request], reply: Reply, stream: bool) -> None:
        super().__init__()
        self._chunks = orchestrator.generate(requests, reply.id, reply.set_model)
        self._stream = stream
        self._reply = reply

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def disconnection() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass

        async def respond() -> None:
            async with aclosing(self._chunks) as chunks:
                if self._stream:
                    await self._send_events(await anext(chunks), chunks, scope, send)
                else:
                    whole = await asyncio.to_thread(self._whole, [chunk async for chunk in chunks])
                    await whole(scope, receive, send)

        await _race(respond(), disconnection())

    def _whole(self, chunks: Sequence[Chunk]) -> Response:
        return JSONResponse(self._reply.whole(chunks), headers={"x-request-id": self._reply.id})

    async def _send_events(self, first: Chunk, rest: AsyncGenerator[Chunk], scope: Scope, send: Send) -> None:
        dialect = dialect_of(scope["path"])

        def encode(chunk: Chunk) -> bytes:
            return dialect.encode(self._reply.events(chunk))

        async def emit(chunk: Chunk) -> None:
            body = await asyncio.to_thread(encode, chunk) if chunk.echo else encode(chunk)  # a prompt can be long
            await send({"type": "http.response.body", "body": body, "more_body": True})

        headers = {"content-type": "text/event-stream", "cache-control": "no-cache", "x-request-id": self._reply.id}
        encoded = [(name.encode(), value.encode()) for name, value in headers.items()]
        await send({"type": "http.response.start", "status": 200, "headers": encoded})
        await emit(first)
        try:
            async for chunk in rest:
                await emit(chunk)
            last = self._reply.last_events()
        except DraftwireError as error:
            last = [dialect.error_body(error)]
        await send({"type": "http.response.body", "body": dialect.encode(last, last=True)})


async def _race(*coroutines: Coroutine[Any, Any, None]) -> None:
    tasks = [asyncio.create_task(coroutine) for coroutine in coroutines]
    try:
        for task in (await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED))[0]:
            task.result()
    finally:
        for task in tasks:
            task.cancel()
