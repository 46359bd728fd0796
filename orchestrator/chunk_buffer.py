"""Between a request's choices and its client, so that a round never waits for the last one's chunk to be sent."""

import asyncio
from collections import deque
from contextlib import suppress

from draftwire.errors import DeadlineError
from draftwire.generation import Chunk
from orchestrator.text.parsing.parser import joined

# A write to a client costs more than a round. On a busy server, each gets one at most every millisecond times the
# running choices, and rounds in between share a chunk.
_UNPACED_CHOICES = 8
_SECONDS_FOR_A_CHOICE = 0.001


class ChunkBuffer:
    """Many writers and one reader. While the reader keeps up, a chunk costs one future and no timer."""

    def __init__(self, capacity: int, stall_seconds: float) -> None:
        self.items: deque[Chunk | BaseException] = deque()
        self.full = False
        self._capacity = capacity
        self._stall_seconds = stall_seconds
        self._loop = asyncio.get_running_loop()
        self._arrival: asyncio.Future[None] | None = None
        self._pause: asyncio.TimerHandle | None = None
        self._paced = False
        self._arrival_count = 0
        self._room = asyncio.Event()
        self._half_empty = asyncio.Event()
        self._taken = 0

    def put(self, item: Chunk | BaseException) -> None:
        self.items.append(item)
        self.full = len(self.items) >= self._capacity
        if not self._pause or not isinstance(item, Chunk) or item.finish or self.full:
            self._wake_reader()

    async def room(self, seconds: float) -> bool:
        """For a writer that has found it full: whether the client makes room within that time."""
        self._room.clear()
        return await _is_set_within(self._room, seconds)

    async def caught_up(self) -> None:
        """If it is full, wait until the client has read enough for a new turn to be worth opening streams for."""
        if not self.full:
            return
        self._half_empty.clear()
        taken = self._taken
        while not await _is_set_within(self._half_empty, self._stall_seconds):
            if self._taken == taken:
                raise DeadlineError(f"the client read nothing for {self._stall_seconds:.0f} seconds")
            taken = self._taken

    def arrival(self, running: int = 0) -> asyncio.Future[None]:
        """For the reader to await when there are no items. `running` counts the choices of all requests."""
        # The first chunk never waits.
        if self._arrival_count and running > _UNPACED_CHOICES:
            self._pause = self._loop.call_later(running * _SECONDS_FOR_A_CHOICE, self._end_pause)
        self._paced = self._pause is not None
        self._arrival_count += 1
        self._arrival = self._loop.create_future()
        return self._arrival

    def take(self) -> Chunk:
        item = self.items.popleft()
        if self._paced and isinstance(item, Chunk):
            item = self._with_following(item)
        if self.full and len(self.items) < self._capacity:
            self.full = False
            self._room.set()
        if len(self.items) <= self._capacity // 2:
            self._half_empty.set()
        self._taken += 1
        if isinstance(item, BaseException):
            raise item
        return item

    def _with_following(self, first: Chunk) -> Chunk:
        """A chunk's drafted tokens are its first ones, so only rounds without any can be added to it."""
        chunks = [first]
        while self.items and isinstance(self.items[0], Chunk):
            if self.items[0].index != first.index or self.items[0].drafted_tokens:
                break
            chunks.append(self.items[0])
            self.items.popleft()
        return _merged(chunks) if len(chunks) > 1 else first

    def _end_pause(self) -> None:
        self._pause = None
        if self.items:
            self._wake_reader()

    def _wake_reader(self) -> None:
        if self._pause:
            self._pause.cancel()
            self._pause = None
        if self._arrival:
            # A turn later, so that the next round's request leaves before this chunk does.
            self._loop.call_soon(_wake, self._arrival)
            self._arrival = None


async def _is_set_within(event: asyncio.Event, seconds: float) -> bool:
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            return await event.wait()
    return False


def _merged(chunks: list[Chunk]) -> Chunk:
    first, last = chunks[0], chunks[-1]
    return Chunk(
        first.index,
        "".join([chunk.text for chunk in chunks]),
        tuple([token for chunk in chunks for token in chunk.token_ids]),
        tuple([entry for chunk in chunks for entry in chunk.logprobs]),
        first.drafted_tokens,
        first.drafted_characters,
        last.finish,
        last.usage,
        tuple(joined([part for chunk in chunks for part in chunk.parts])),
        first.echo,
    )


def _wake(arrival: asyncio.Future[None]) -> None:
    if not arrival.cancelled():
        arrival.set_result(None)
