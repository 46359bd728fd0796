"""One model's turns to run, shared evenly among the requests that want them."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field


@dataclass(eq=False)
class Share:
    """One request's part in them."""

    arrived: float
    running: int = 0
    waiters: deque[asyncio.Future[None]] = field(default_factory=deque)


class Turns:
    """A free turn goes to the request that has the fewest, and among equals to the oldest."""

    def __init__(self, total: int) -> None:
        self.total = total
        self.running = 0
        self.admitted = 0  # choices that run or wait to, without those whose client is not reading
        self._waiting: set[Share] = set()

    @asynccontextmanager
    async def turn(self, share: Share) -> AsyncIterator[None]:
        granted = asyncio.get_running_loop().create_future()
        share.waiters.append(granted)
        self._waiting.add(share)
        self._grant()
        try:
            await granted
            yield
        finally:
            if not granted.cancelled():
                self.running -= 1
                share.running -= 1
                self._grant()

    def is_owed(self, share: Share) -> bool:
        """Whether this request should give a turn to one that waits, and would still have no fewer than that one."""
        return share.running > 1 and any(other.running + 1 < share.running for other in self._waiting)

    def _grant(self) -> None:
        while self._waiting and self.running < self.total:
            share = min(self._waiting, key=lambda each: (each.running, each.arrived))
            granted = share.waiters.popleft()
            if not share.waiters:
                self._waiting.remove(share)
            if not granted.cancelled():
                self.running += 1
                share.running += 1
                granted.set_result(None)
