"""Chooses what goes into the next message, from the outboxes of many streams."""

import asyncio
from typing import Generic, TypeVar

from draftwire.rpc.outbox import Outbox

Signal = TypeVar("Signal")

BULK_BYTES = 64 << 10
ENVELOPE_BYTES = 64  # more than a batch adds to its one message
_BATCH_BYTES = 1 << 20


class Interleaver(Generic[Signal]):
    """Each stream's items keep their order. A bulky one travels alone, and lets the others' small ones go first."""

    def __init__(self) -> None:
        self._waiting: dict[int, Outbox[bytes | Signal]] = {}
        self._changed = asyncio.Event()
        self._closed = False
        self._bulk_is_due = False

    def notice(self, stream: int, outbox: Outbox[bytes | Signal]) -> None:
        """Something has been put in the stream's outbox."""
        self._waiting[stream] = outbox
        self._changed.set()

    def close(self) -> None:
        """Iteration ends once all that waits has been taken."""
        self._closed = True
        self._changed.set()

    def __aiter__(self) -> "Interleaver[Signal]":
        return self

    async def __anext__(self) -> list[tuple[int, bytes | Signal]]:
        while True:
            # The two kinds take turns, so that neither starves on a full link.
            batch = self._take_bulk() if self._bulk_is_due else []
            self._bulk_is_due = not batch
            batch = batch or self._take_small()
            if batch:
                return batch
            if self._waiting:
                continue
            if self._closed:
                raise StopAsyncIteration
            self._changed.clear()
            await self._changed.wait()

    def _take_small(self) -> list[tuple[int, bytes | Signal]]:
        batch, room = [], _BATCH_BYTES
        waiting, self._waiting = self._waiting, {}
        for stream, outbox in waiting.items():
            while outbox and room > 0 and _size(outbox.peek()) < BULK_BYTES:
                item = outbox.take()
                batch.append((stream, item))
                room -= _size(item)
            if outbox:
                self._waiting[stream] = outbox
        return batch

    def _take_bulk(self) -> list[tuple[int, bytes | Signal]]:
        for stream, outbox in self._waiting.items():
            if outbox and _size(outbox.peek()) >= BULK_BYTES:
                self._waiting[stream] = self._waiting.pop(stream)  # to the back of the line
                return [(stream, outbox.take())]
        return []


def _size(item: object) -> int:
    return len(item) if isinstance(item, bytes) else ENVELOPE_BYTES
