"""Keeps a suspect's first round apart from all other first rounds, so that a crash has one culprit.

When a target dies, all its sequences move to the next, the one that killed it among them. Were they to start there
together, the second death would fall on all of them alike. Sequences that are past their first round run on.
"""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager


class Quarantine:
    def __init__(self) -> None:
        self._door = asyncio.Lock()  # first come, first served
        self._starting = 0
        self._none_starting = asyncio.Event()
        self._none_starting.set()

    @asynccontextmanager
    async def alone(self) -> AsyncIterator[None]:
        async with self._door:
            await self._none_starting.wait()
            yield

    @asynccontextmanager
    async def with_others(self) -> AsyncIterator[None]:
        async with self._door:
            self._starting += 1
            self._none_starting.clear()
        try:
            yield
        finally:
            self._starting -= 1
            if not self._starting:
                self._none_starting.set()
