"""The service's side: each carried stream runs the handler that a call of its own would."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from typing import Any, NoReturn

import grpc
from google.protobuf.message import DecodeError, Message

from draftwire.errors import InvalidRequestError, OverloadedError, require
from draftwire.limits import MAX_MESSAGE_BYTES
from draftwire.rpc.batch.interleaving import BULK_BYTES, ENVELOPE_BYTES, Interleaver
from draftwire.rpc.channels import DRAINING
from draftwire.rpc.outbox import Outbox
from draftwire.rpc.serving import Context, GrpcServer, errors_as_status
from draftwire.v1 import batch_pb2 as pb
from draftwire.v1 import batch_pb2_grpc

Handler = Callable[[AsyncIterator[Any], Any], Awaitable[None]]

_UNREAD_BYTES = MAX_MESSAGE_BYTES  # of one stream, where a call of its own would be slowed by flow control


class BatchServicer(batch_pb2_grpc.BatchServicer):
    def __init__(self, server: GrpcServer, handler: Handler, request_type: type[Message]) -> None:
        batch_pb2_grpc.add_BatchServicer_to_server(self, server.grpc)
        server.services.append("draftwire.v1.Batch")
        self._server = server
        self._handler = handler
        self._request_type = request_type

    async def Carry(self, requests: AsyncIterator[pb.CarryRequest], context: Context) -> None:  # type: ignore[override]
        streams: dict[int, _Stream] = {}
        outgoing = Interleaver[pb.StreamEnd]()
        async with errors_as_status(context):
            reader = asyncio.create_task(self._read(requests, streams, outgoing))
            reader.add_done_callback(lambda _: outgoing.close())
            try:
                async for batch in outgoing:
                    await context.write(_response(batch))
                    for number, item in batch:
                        if isinstance(item, bytes) and number in streams:
                            streams[number].sent(len(item))
                await reader
            finally:
                reader.cancel()
                for stream in streams.values():
                    stream.task.cancel()

    async def _read(
        self, requests: AsyncIterator[pb.CarryRequest], streams: dict[int, "_Stream"], outgoing: Interleaver[Any]
    ) -> None:
        async for request in requests:
            for start in request.started[:]:
                require(start.stream not in streams, f"stream {start.stream} is already open")
                handler = _refuse if self._server.draining else self._handler
                streams[start.stream] = _Stream(start, handler, self._request_type, outgoing, streams)
            require(len(request.streams) == len(request.messages), "each message must have its stream")
            for number, data in zip(request.streams[:], request.messages[:], strict=True):
                if number in streams:
                    streams[number].receive(data)
            for number in streams.keys() & request.closed[:]:
                streams[number].inbox.close()
            for number in streams.keys() & request.cancelled[:]:
                streams[number].task.cancel()
        for stream in streams.values():
            stream.inbox.close()
        await asyncio.gather(*(stream.task for stream in streams.values()), return_exceptions=True)


class _Stream:
    """To its handler, this is both the iterator of requests and the context."""

    def __init__(
        self,
        start: pb.StreamStart,
        handler: Handler,
        request_type: type[Message],
        outgoing: Interleaver[pb.StreamEnd],
        streams: dict[int, "_Stream"],
    ) -> None:
        self.inbox = Outbox[bytes]()
        self._number = start.stream
        self._metadata = tuple(start.metadata.items())
        self._request_type = request_type
        self._outgoing = outgoing
        self._outbox = Outbox[bytes | pb.StreamEnd]()
        self._unread = self._unsent = 0  # bytes
        self._has_room = asyncio.Event()
        self._end: pb.StreamEnd | None = None
        self.task = asyncio.create_task(self._run(handler))
        self.task.add_done_callback(lambda _: streams.pop(start.stream))

    def receive(self, data: bytes) -> None:
        if self._unread <= _UNREAD_BYTES:
            self._unread += len(data) + ENVELOPE_BYTES
            self.inbox.put(data)
        else:
            self._finish("RESOURCE_EXHAUSTED", "the stream's messages come faster than they can be read")
            self.task.cancel()

    def sent(self, size: int) -> None:
        self._unsent -= size
        if self._unsent < BULK_BYTES:
            self._has_room.set()

    def __aiter__(self) -> "_Stream":
        return self

    async def __anext__(self) -> Message:
        data = await anext(self.inbox)
        self._unread -= len(data) + ENVELOPE_BYTES
        try:
            return self._request_type.FromString(data)
        except DecodeError:
            raise InvalidRequestError(f"a message is not a {self._request_type.__name__}") from None

    def invocation_metadata(self) -> Sequence[tuple[str, str]]:
        return self._metadata

    async def write(self, message: Message) -> None:
        data = message.SerializeToString()
        if len(data) + ENVELOPE_BYTES > MAX_MESSAGE_BYTES:  # the caller would end the whole call
            raise OverloadedError(f"a reply of {len(data)} bytes is too large to send")
        self._put(data)
        self._unsent += len(data)
        if self._unsent >= BULK_BYTES:
            self._has_room.clear()
            await self._has_room.wait()

    async def abort(self, code: grpc.StatusCode, details: str, trailers: object = ()) -> NoReturn:
        self._finish(code.name, details)
        raise grpc.aio.AbortError

    async def _run(self, handler: Handler) -> None:
        try:
            await handler(self, self)
        except grpc.aio.AbortError:
            return
        self._finish("OK", "")

    def _finish(self, status: str, details: str) -> None:
        if self._end is None:
            self._end = pb.StreamEnd(stream=self._number, status=status, details=details)
            self._put(self._end)

    def _put(self, item: bytes | pb.StreamEnd) -> None:
        self._outbox.put(item)
        self._outgoing.notice(self._number, self._outbox)


async def _refuse(requests: object, context: _Stream) -> None:
    await context.abort(grpc.StatusCode.UNAVAILABLE, DRAINING)


def _response(batch: Sequence[tuple[int, bytes | pb.StreamEnd]]) -> pb.CarryResponse:
    return pb.CarryResponse(
        streams=[number for number, item in batch if isinstance(item, bytes)],
        messages=[item for _, item in batch if isinstance(item, bytes)],
        ended=[item for _, item in batch if not isinstance(item, bytes)],
    )
