"""A queue in front of a reader that may be slow."""

import asyncio
import time
from collections import deque
from typing import Generic, TypeVar

from draftwire.limits import MAX_BACKLOG_BYTES

T = TypeVar("T")


class Outbox(Generic[T]):
    """Never makes a writer wait. Past a bound on bytes or age, it forgets the oldest items that may be lost."""

    def __init__(self, max_bytes: int = MAX_BACKLOG_BYTES, max_seconds: float = float("inf")) -> None:
        self._max_bytes = max_bytes
        self._max_seconds = max_seconds
        self._items: deque[tuple[T, int, float]] = deque()
        self._bytes = 0
        self._closed = False
        self._changed = asyncio.Event()

    def __len__(self) -> int:
        return len(self._items)

    def put(self, item: T, droppable_bytes: int = 0) -> None:
        self._items.append((item, droppable_bytes, now := time.monotonic()))
        self._bytes += droppable_bytes
        while self._bytes:
            oldest, size, since = next((i, size, since) for i, (_, size, since) in enumerate(self._items) if size)
            if self._bytes <= self._max_bytes and now - since <= self._max_seconds:
                break
            self._bytes -= size
            del self._items[oldest]
        self._changed.set()

    def close(self) -> None:
        """Iteration ends once the items already here have been read."""
        self._closed = True
        self._changed.set()

    def peek(self) -> T:
        return self._items[0][0]

    def take(self) -> T:
        """The oldest item, of which there must be one."""
        item, size, _ = self._items.popleft()
        self._bytes -= size
        return item

    def take_all(self) -> list[T]:
        return [self.take() for _ in range(len(self))]

    def __aiter__(self) -> "Outbox[T]":
        return self

    async def __anext__(self) -> T:
        while not self._items:
            if self._closed:
                raise StopAsyncIteration
            self._changed.clear()
            await self._changed.wait()
        return self.take()
