"""Between a request's choices and its client, so that a round never waits for the last one's chunk to be sent."""

import asyncio
from collections import deque
from contextlib import suppress

from draftwire.errors import DeadlineError
from draftwire.generation import Chunk


class ChunkBuffer:
    """Many writers and one reader. While the reader keeps up, a chunk costs one future and no timer."""

    def __init__(self, capacity: int, stall_seconds: float) -> None:
        self.items: deque[Chunk | BaseException] = deque()
        self.full = False
        self._capacity = capacity
        self._stall_seconds = stall_seconds
        self._loop = asyncio.get_running_loop()
        self._arrival: asyncio.Future[None] | None = None
        self._room = asyncio.Event()
        self._half_empty = asyncio.Event()
        self._taken = 0

    def put(self, item: Chunk | BaseException) -> None:
        self.items.append(item)
        self.full = len(self.items) >= self._capacity
        if self._arrival and not self._arrival.done():
            self._arrival.set_result(None)

    async def room(self, seconds: float) -> bool:
        """For a writer that has found it full: whether the client makes room within that time."""
        self._room.clear()
        return await _is_set_within(self._room, seconds)

    async def caught_up(self) -> None:
        """If it is full, wait until the client has read enough for a new turn to be worth opening a sequence for."""
        if not self.full:
            return
        self._half_empty.clear()
        taken = self._taken
        while not await _is_set_within(self._half_empty, self._stall_seconds):
            if self._taken == taken:
                raise DeadlineError(f"the client read nothing for {self._stall_seconds:.0f} seconds")
            taken = self._taken

    def arrival(self) -> asyncio.Future[None]:
        """For the reader to await when there are no items."""
        self._arrival = self._loop.create_future()
        return self._arrival

    def take(self) -> Chunk:
        item = self.items.popleft()
        if self.full and len(self.items) < self._capacity:
            self.full = False
            self._room.set()
        if len(self.items) <= self._capacity // 2:
            self._half_empty.set()
        self._taken += 1
        if isinstance(item, BaseException):
            raise item
        return item


async def _is_set_within(event: asyncio.Event, seconds: float) -> bool:
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            return await event.wait()
    return False
