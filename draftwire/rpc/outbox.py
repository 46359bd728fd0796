"""A queue in front of a reader that may be slow."""

import asyncio
from collections import deque
from typing import Generic, TypeVar

from draftwire.limits import MAX_BACKLOG_BYTES

T = TypeVar("T")


class Outbox(Generic[T]):
    """Never makes a writer wait. When the items' sizes add up to more than a bound, it forgets the oldest."""

    def __init__(self, max_bytes: int = MAX_BACKLOG_BYTES) -> None:
        self._max_bytes = max_bytes
        self._items: deque[tuple[T, int]] = deque()
        self._bytes = 0
        self._closed = False
        self._changed = asyncio.Event()

    def __len__(self) -> int:
        return len(self._items)

    def put(self, item: T, size: int = 0) -> None:
        self._items.append((item, size))
        self._bytes += size
        while self._bytes > self._max_bytes:
            self._take()
        self._changed.set()

    def close(self) -> None:
        """Iteration ends once the items already here have been read."""
        self._closed = True
        self._changed.set()

    def __aiter__(self) -> "Outbox[T]":
        return self

    async def __anext__(self) -> T:
        while not self._items:
            if self._closed:
                raise StopAsyncIteration
            self._changed.clear()
            await self._changed.wait()
        return self._take()

    def _take(self) -> T:
        item, size = self._items.popleft()
        self._bytes -= size
        return item
