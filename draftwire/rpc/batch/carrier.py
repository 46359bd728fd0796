"""The caller's side: one Carry call, and the streams in it."""

import asyncio
import itertools
import logging
from collections.abc import AsyncIterator
from enum import Enum
from typing import Any

from google.protobuf.message import DecodeError, Message

from draftwire.rpc.batch.interleaving import ENVELOPE_BYTES, Interleaver
from draftwire.rpc.calls import CANCELLED, FAREWELL_SECONDS, UNREADABLE, Caller, DirectCall, Ending
from draftwire.rpc.outbox import Outbox
from draftwire.v1 import batch_pb2 as pb
from draftwire.v1.batch_pb2_grpc import BatchStub

log = logging.getLogger(__name__)


class _Stop(Enum):
    CLOSE = 1
    CANCEL = 2


_Signal = pb.StreamStart | _Stop


class Carrier:
    """It ends with its last stream, so that a service which is draining does not wait for it."""

    def __init__(self, channel: Any, reply_type: type[Message], max_message_bytes: int) -> None:
        self.max_message_bytes = max_message_bytes - ENVELOPE_BYTES
        self.outgoing = Interleaver[_Signal]()
        self.takes_streams = True
        self._reply_type = reply_type
        self._streams: dict[int, CarriedCall] = {}
        self._numbers = itertools.count()
        carry = BatchStub(channel).Carry
        self._call = DirectCall(lambda _, metadata: carry(self._requests()), Caller(self._deliver, self._ended))

    def open(self, caller: Caller) -> "CarriedCall":
        number = next(self._numbers)
        self._streams[number] = CarriedCall(self, number, caller)
        return self._streams[number]

    def end(self, number: int, ending: Ending) -> None:
        stream = self._streams.pop(number, None)
        if not self._streams and self.takes_streams:
            self.takes_streams = False
            self.outgoing.close()
            self._call.close()
        if stream:
            stream.ended(ending)

    async def _requests(self) -> AsyncIterator[pb.CarryRequest]:
        async for batch in self.outgoing:
            request = pb.CarryRequest()
            for number, item in batch:
                if isinstance(item, bytes):
                    request.streams.append(number)
                    request.messages.append(item)
                elif isinstance(item, pb.StreamStart):
                    request.started.append(item)
                else:
                    (request.closed if item is _Stop.CLOSE else request.cancelled).append(number)
            yield request

    def _deliver(self, response: pb.CarryResponse) -> None:
        for number, data in zip(response.streams[:], response.messages[:], strict=False):
            if number not in self._streams:
                continue
            stream = self._streams[number]
            try:
                stream.caller.on_message(self._reply_type.FromString(data))
            except Exception as error:  # what one stream is sent must not end the others
                log.debug("a reply cannot be used", exc_info=not isinstance(error, DecodeError))
                stream.cancel(UNREADABLE)
        for end in response.ended[:]:
            self.end(end.stream, Ending(end.status, end.details, chosen=True))

    def _ended(self, ending: Ending) -> None:
        self.takes_streams = False
        self.outgoing.close()
        for number in list(self._streams):
            self.end(number, ending)


class CarriedCall:
    def __init__(self, carrier: Carrier, number: int, caller: Caller) -> None:
        self.caller = caller
        self._carrier = carrier
        self._number = number
        self._outbox = Outbox[bytes | _Signal](max_seconds=caller.stale_seconds)
        self._open = True
        self._farewell: asyncio.TimerHandle | None = None
        self._put(pb.StreamStart(stream=number, metadata=dict(caller.metadata)))

    def send(self, message: Message, droppable_bytes: int = 0) -> None:
        data = message.SerializeToString()
        if len(data) <= self._carrier.max_message_bytes:
            self._put(data, droppable_bytes)
        else:  # the service would end the whole call
            self.cancel(Ending("RESOURCE_EXHAUSTED", f"a message of {len(data)} bytes is too large for the service"))

    def close(self) -> None:
        if self._open:
            self._put(_Stop.CLOSE)
            self._farewell = asyncio.get_running_loop().call_later(FAREWELL_SECONDS, self.cancel)

    def cancel(self, ending: Ending = CANCELLED) -> None:
        if self._open:
            self._outbox.take_all()
            self._put(_Stop.CANCEL)
            self._carrier.end(self._number, ending)

    def ended(self, ending: Ending) -> None:
        self._open = False
        if self._farewell:
            self._farewell.cancel()
        self.caller.on_end(ending)

    def _put(self, item: bytes | _Signal, droppable_bytes: int = 0) -> None:
        if self._open:
            self._outbox.put(item, droppable_bytes)
            self._carrier.outgoing.notice(self._number, self._outbox)
