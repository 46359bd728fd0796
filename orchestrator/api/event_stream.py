"""Server-sent events, which are never silent for so long that a client or a proxy gives up."""

import asyncio
import time
from collections.abc import AsyncIterable

from starlette.types import Send

from draftwire.errors import DraftwireError
from draftwire.generation import Chunk
from draftwire.limits import MAX_GRAMMAR_SECONDS
from draftwire.process.telemetry.request_ids import REQUEST_ID
from orchestrator.api.dialects import Dialect, Reply

KEEP_ALIVE_SECONDS = 5.0
# How long the status waits for a first chunk, so that what the target refuses is still a proper HTTP error.
STATUS_WAIT_SECONDS = 1.0
GRAMMAR_STATUS_WAIT_SECONDS = 2 * MAX_GRAMMAR_SECONDS

_COMMENT = b": keep-alive\n\n"


class EventStream:
    def __init__(self, dialect: Dialect, reply: Reply, request_id: str, send: Send) -> None:
        self._dialect = dialect
        self._reply = reply
        self._send = send
        self._headers = {"content-type": "text/event-stream", "cache-control": "no-cache", REQUEST_ID: request_id}
        self.started = False
        self._next_keep_alive = 0.0
        self._keeping_alive: asyncio.Task[None] | None = None

    def admitted(self, may_be_refused: bool) -> None:
        if not self._keeping_alive:
            wait = GRAMMAR_STATUS_WAIT_SECONDS if may_be_refused else STATUS_WAIT_SECONDS
            self._keeping_alive = asyncio.create_task(self._keep_alive(wait))

    async def send_all(self, chunks: AsyncIterable[Chunk]) -> None:
        try:
            async for chunk in chunks:
                if chunk.echo:  # a prompt can be long
                    await self._write(await asyncio.to_thread(self._encode, chunk))
                else:
                    await self._write(self._encode(chunk))
        finally:
            if self._keeping_alive:
                self._keeping_alive.cancel()
        await self._write(self._dialect.encode(self._reply.last_events(), last=True), more=False)

    async def send_error(self, error: DraftwireError) -> None:
        await self._write(self._dialect.encode([self._dialect.error_body(error)], last=True), more=False)

    def _encode(self, chunk: Chunk) -> bytes:
        return self._dialect.encode(self._reply.events(chunk))

    async def _keep_alive(self, wait: float) -> None:
        await asyncio.sleep(wait)
        while True:
            if time.monotonic() >= self._next_keep_alive:
                await self._write(self._dialect.encode(self._reply.keep_alive()) or _COMMENT)
            await asyncio.sleep(self._next_keep_alive - time.monotonic())

    async def _write(self, body: bytes, more: bool = True) -> None:
        if body:  # a chunk has no events while its text is held back
            self._next_keep_alive = time.monotonic() + KEEP_ALIVE_SECONDS
        if not self.started:
            self.started = True
            headers = [(name.encode(), value.encode()) for name, value in self._headers.items()]
            await self._send({"type": "http.response.start", "status": 200, "headers": headers})
        await self._send({"type": "http.response.body", "body": body, "more_body": more})
