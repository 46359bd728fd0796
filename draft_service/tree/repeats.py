"""Guesses from what followed the same tokens earlier."""

import asyncio

from draft_service.tree.growth import Guesses
from draft_service.tree.suffix_index import LONGEST_MATCH, SuffixIndex, continuations
from draftwire.tree import Path

_LONG_BACKLOG = 256  # tokens; indexing more than this would hold up the other streams
_LONGEST_BACKLOG = 1 << 17  # of which only this much is indexed, at nearly a kilobyte for each token


class Repeats:
    """Looks in a sequence's own `tokens`, which its owner extends, and in any other texts."""

    def __init__(self, tokens: list[int], *others: SuffixIndex) -> None:
        self._tokens = tokens
        self._indexes = SuffixIndex(), *others
        self._indexed = 0

    async def catch_up(self) -> None:
        if len(self._tokens) - self._indexed > _LONG_BACKLOG:
            start = max(self._indexed, len(self._tokens) - _LONGEST_BACKLOG)
            await asyncio.to_thread(self._indexes[0].add, self._tokens, start)
        else:
            self._indexes[0].add(self._tokens, self._indexed)
        self._indexed = len(self._tokens)

    def guesses(self, path: Path) -> Guesses:
        ending = [*self._tokens[-LONGEST_MATCH:], *path]
        return continuations([match for index in self._indexes for match in index.matches(ending)])
