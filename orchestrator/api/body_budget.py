"""One bound on the memory that requests' bodies hold, from their first byte until they are answered."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterable, Iterator
from contextlib import contextmanager

from draftwire import limits
from draftwire.errors import InvalidRequestError, OverloadedError

_NO_ROOM = "the server holds too many bytes of request bodies; try again later"


class SlowBodyError(InvalidRequestError):
    http_status = 408
    code = "request_timeout"


class BodyBudget:
    """A client may hold no more than remains free, so it always leaves room for the others."""

    def __init__(self) -> None:
        self.arriving: dict[HeldBody, asyncio.Timeout] = {}  # with their deadlines, the oldest first
        self._free = limits.MAX_HELD_BODY_BYTES
        self._held = Counter[str]()

    @contextmanager
    def holding(self, client: str) -> Iterator["HeldBody"]:
        body = HeldBody(self, client)
        try:
            yield body
        finally:
            self.resize(body, 0)

    def resize(self, body: "HeldBody", size: int) -> None:
        self._free -= size - body.size
        self._held[body.client] += size - body.size
        body.size = size
        if not self._held[body.client]:
            del self._held[body.client]

    def make_room_for(self, body: "HeldBody") -> None:
        """The client that holds the most gives up its oldest unfinished body, which may be this one."""
        while self._held[body.client] > self._free:
            displaced = max([*self.arriving, body], key=lambda each: self._held[each.client])
            self.resize(displaced, 0)
            if displaced is body:
                raise OverloadedError(_NO_ROOM)
            displaced.is_displaced = True
            deadline = self.arriving.pop(displaced)
            if not deadline.expired():
                deadline.reschedule(0)  # wakes its reader


class HeldBody:
    def __init__(self, budget: BodyBudget, client: str) -> None:
        self.client = client
        self.size = 0
        self.is_displaced = False
        self._budget = budget

    def grow(self, size: int) -> None:
        if self.is_displaced:
            raise OverloadedError(_NO_ROOM)
        self._budget.resize(self, self.size + size)
        self._budget.make_room_for(self)

    async def read(self, parts: AsyncIterable[bytes]) -> bytes:
        data: list[bytes] = []
        try:
            async with asyncio.timeout(limits.BODY_SECONDS) as deadline:
                self._budget.arriving[self] = deadline
                async for part in parts:
                    self.grow(len(part))
                    data.append(part)
            return b"".join(data)
        except TimeoutError:
            if self.is_displaced:
                raise OverloadedError(_NO_ROOM) from None
            raise SlowBodyError(f"the body did not arrive within {limits.BODY_SECONDS:g} seconds") from None
        finally:
            self._budget.arriving.pop(self, None)
            data.clear()  # or an error's traceback would keep it until the next collection
