"""A two-way stream as its caller sees it: sending never waits, and what comes back is handed to a listener."""

import asyncio
import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Protocol

import grpc
from google.protobuf.message import Message

from draftwire.rpc.channels import OWN_STATUS
from draftwire.rpc.outbox import Outbox

FAREWELL_SECONDS = 5.0  # that a closed stream has to end in, before it is cancelled

_finishing: set[asyncio.Task[None]] = set()  # the loop holds only weak references to tasks


@dataclass(frozen=True)
class Ending:
    status: str
    details: str = ""
    chosen: bool = False  # by the service, and not made up by the transport

    @classmethod
    async def of(cls, call: Any) -> "Ending":
        """Of a gRPC call."""
        trailers = tuple(await call.trailing_metadata() or ())
        return cls((await call.code()).name, await call.details() or "", OWN_STATUS in trailers)


CANCELLED = Ending("CANCELLED", "the stream was cancelled")
UNREADABLE = Ending("INTERNAL", "its reply cannot be parsed")


@dataclass(frozen=True)
class Caller:
    on_message: Callable[[Any], None]
    on_end: Callable[[Ending], None]  # once, and last
    metadata: Sequence[tuple[str, str]] = ()
    stale_seconds: float = math.inf  # after which a droppable message that has not left is forgotten


class Call(Protocol):
    def send(self, message: Message, droppable_bytes: int = 0) -> None: ...

    def close(self) -> None:
        """Say that nothing more will be sent.

        Better than cancelling, which proxies count as an error, and which leaks 96 bytes in a gRPC 1.86 server.
        """

    def cancel(self) -> None: ...


class DirectCall:
    """A gRPC call of its own, for a service that cannot batch."""

    def __init__(self, method: Any, caller: Caller) -> None:
        self._caller = caller
        self._outbox = Outbox[Message](max_seconds=caller.stale_seconds)
        self._call = method(self._outbox, metadata=tuple(caller.metadata))
        self._ending = CANCELLED
        self._reader = asyncio.create_task(self._read())
        self._reader.add_done_callback(self._ended)

    def send(self, message: Message, droppable_bytes: int = 0) -> None:
        self._outbox.put(message, droppable_bytes)

    def close(self) -> None:
        self._outbox.close()
        let_finish(self._reader)

    def cancel(self) -> None:
        self._reader.cancel()

    async def _read(self) -> None:
        with suppress(grpc.RpcError):
            async for message in self._call:
                if message is None:  # gRPC's word for bytes that are not a message
                    self._ending = UNREADABLE
                    return
                self._caller.on_message(message)
        self._ending = await Ending.of(self._call)

    def _ended(self, reader: asyncio.Task[None]) -> None:
        self._call.cancel()
        self._outbox.close()
        self._caller.on_end(self._ending)


def let_finish(task: asyncio.Task[None]) -> None:
    """Nobody need wait for the task, which is cancelled if it takes more than a few seconds."""
    timer = asyncio.get_running_loop().call_later(FAREWELL_SECONDS, task.cancel)
    _finishing.add(task)
    task.add_done_callback(_finishing.discard)
    task.add_done_callback(lambda _: timer.cancel())
