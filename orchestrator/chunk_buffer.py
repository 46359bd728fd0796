"""Between a request's choices and its client, so that a round never waits for the last one's chunk to be sent."""

import asyncio
from collections import deque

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

    def put(self, item: Chunk | BaseException) -> None:
        self.items.append(item)
        self.full = len(self.items) >= self._capacity
        if self._arrival:
            # A turn later, so that the next round's request leaves before this chunk does.
            self._loop.call_soon(_wake, self._arrival)
            self._arrival = None

    async def room(self) -> None:
        """Wait while the client is behind, but do not let one that has stopped reading keep its turn for ever."""
        self._room.clear()
        try:
            async with asyncio.timeout(self._stall_seconds):
                await self._room.wait()
        except TimeoutError:
            raise DeadlineError(f"the client read nothing for {self._stall_seconds:.0f} seconds") from None

    def arrival(self) -> asyncio.Future[None]:
        """For the reader to await when there are no items."""
        self._arrival = self._loop.create_future()
        return self._arrival

    def take(self) -> Chunk:
        item = self.items.popleft()
        if self.full and len(self.items) < self._capacity:
            self.full = False
            self._room.set()
        if isinstance(item, BaseException):
            raise item
        return item


def _wake(arrival: asyncio.Future[None]) -> None:
    if not arrival.cancelled():
        arrival.set_result(None)
