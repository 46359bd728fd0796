"""A two-way stream as its caller sees it: sending never waits, and what comes back is handed to a listener."""

import asyncio
import logging
from collections.abc import Callable, Coroutine
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import grpc
from google.protobuf.message import Message

from draftwire.errors import DraftwireError, InvalidRequestError
from draftwire.rpc.channels import OWN_STATUS, is_death
from draftwire.rpc.outbox import Outbox

log = logging.getLogger(__name__)

Request = TypeVar("Request")
T = TypeVar("T")

_FAREWELL_SECONDS = 5.0  # that a closed stream has to end in, before it is cancelled
_FAILED_WRITE = "Internal error from Core"  # the status that gRPC makes up when a stream ends under a write
_CAUSE_SECONDS = 1.0  # in which the true status follows that one

_running: set[asyncio.Task[None]] = set()  # the loop holds only weak references to tasks


@dataclass(frozen=True)
class Ending:
    """Of a stream, or of one sequence on it."""

    status: str
    details: str = ""
    chosen: bool = False  # by the service, and not made up by the transport

    @classmethod
    def of(cls, error: DraftwireError) -> "Ending":
        return cls(error.status, str(error), chosen=True)

    @property
    def is_death(self) -> bool:
        return is_death(self.status, self.details)


CANCELLED = Ending("CANCELLED", "the stream was cancelled")


class Call(Generic[Request]):
    """Whatever is added to `next` in one turn of the event loop leaves in one message."""

    def __init__(
        self,
        method: Any,
        new_request: Callable[[], Request],
        encode: Callable[[Request], Message],
        on_reply: Callable[[Any], None],
        on_end: Callable[[Ending], None],
    ) -> None:
        """`on_end` is called once, and last. A reply for which `on_reply` raises an error ends the stream."""
        self._new_request = new_request
        self._encode = encode
        self._on_reply = on_reply
        self._on_end = on_end
        self._next: Request | None = None
        self._requests = Outbox[Request | Message]()
        self._call = method()
        self._ending = CANCELLED
        self._knows_cause = asyncio.Event()
        self._writer = asyncio.create_task(self._write())
        self._reader = asyncio.create_task(self._read())
        self._reader.add_done_callback(self._ended)
        self._call.add_done_callback(self._note_status)
        _running.add(self._reader)

    @property
    def next(self) -> Request:
        """The request that will leave next, for the caller to fill in."""
        if self._next is None:
            self._next = self._new_request()
            self._requests.put(self._next)
        return self._next

    @property
    def is_lagging(self) -> bool:
        return len(self._requests) > (self._next is not None)

    def send(self, request: Request) -> None:
        """In a message of its own, after all that came before. What cannot be encoded fails here, and alone."""
        self._requests.put(self._encode(request))
        self.seal()

    def seal(self) -> None:
        """Add nothing more to the request that is being filled in."""
        self._next = None

    def close(self) -> None:
        """Say that nothing more will be sent.

        Better than cancelling, which proxies count as an error, and which leaks 96 bytes in a gRPC 1.86 server.
        """
        self._requests.close()
        timer = asyncio.get_running_loop().call_later(_FAREWELL_SECONDS, self.cancel)
        self._reader.add_done_callback(lambda _: timer.cancel())

    def cancel(self) -> None:
        self._reader.cancel()

    async def _write(self) -> None:
        try:
            async for request in self._requests:
                if request is self._next:
                    self._next = None
                await self._call.write(request if isinstance(request, Message) else self._encode(request))
            await self._call.done_writing()
        except (grpc.RpcError, asyncio.InvalidStateError):
            pass  # the reader learns why
        except Exception as error:
            # A stream that can no longer send would keep its sequences waiting for ever.
            log.exception("a request cannot be sent")
            self._ending = Ending("INTERNAL", f"a request to it cannot be sent: {error}")
            self.cancel()

    async def _read(self) -> None:
        try:
            while (message := await self._call.read()) is not grpc.aio.EOF:
                if message is None:  # gRPC's word for bytes that are not a message
                    raise InvalidRequestError("it cannot be parsed")
                self._on_reply(message)
        except grpc.RpcError:
            pass
        except Exception as error:
            if not isinstance(error, DraftwireError):  # then the fault is ours, and not the service's
                log.exception("a reply cannot be used")
            self._ending = Ending("INTERNAL", f"its reply cannot be used: {error}")
            return
        with suppress(TimeoutError):
            await asyncio.wait_for(self._knows_cause.wait(), _CAUSE_SECONDS)

    def _note_status(self, call: Any) -> None:
        """gRPC calls this for each status, and a made-up one may replace the true one before any task can read it."""
        if self._knows_cause.is_set() or self._reader.done() or self._reader.cancelling():
            return
        is_chosen = OWN_STATUS in tuple(_at_once(call.trailing_metadata()) or ())
        self._ending = Ending(_at_once(call.code()).name, _at_once(call.details()) or "", is_chosen)
        if self._ending.details != _FAILED_WRITE:
            self._knows_cause.set()

    def _ended(self, reader: asyncio.Task[None]) -> None:
        _running.discard(reader)
        self._writer.cancel()
        self._call.cancel()
        self._on_end(self._ending)


def _at_once(coroutine: Coroutine[Any, Any, T]) -> T:
    """The result of a coroutine that has nothing to wait for."""
    try:
        coroutine.send(None)
    except StopIteration as done:
        result: T = done.value
        return result
    raise RuntimeError("the call has no status yet")
