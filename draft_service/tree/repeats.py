"""Guesses from what followed the same tokens earlier."""

import asyncio

from draft_service.tree.growth import Guesses
from draft_service.tree.suffix_index import LONGEST_MATCH, Match, SuffixIndex, continuations
from draftwire.prediction import Follower, Prediction
from draftwire.sampling import Opening
from draftwire.tree import Path

_LONG_BACKLOG = 256  # tokens; indexing more than this would hold up the other streams
_LONGEST_BACKLOG = 1 << 17  # of which only this much is indexed, at nearly a kilobyte for each token
_CLIENTS_WORD = 2  # a place in the prediction counts as a match this many tokens longer


class Repeats:
    """Looks in a sequence's own `tokens`, which its owner extends, in its opening's prediction, and in other texts."""

    def __init__(self, tokens: list[int], *others: SuffixIndex, opening: Opening | None = None) -> None:
        self._tokens = tokens
        self._indexes = SuffixIndex(), *others
        self._indexed = 0
        self._predicted = opening.prediction[:_LONGEST_BACKLOG] if opening else ()
        self._followed = opening.prompt_length if opening else 0
        self._follower: Follower | None = None

    async def catch_up(self) -> None:
        if self._predicted:
            self._follower = self._follower or Follower(await asyncio.to_thread(Prediction, self._predicted))
            self._follower.extend(self._tokens[self._followed :])
            self._followed = len(self._tokens)
        if len(self._tokens) - self._indexed > _LONG_BACKLOG:
            start = max(self._indexed, len(self._tokens) - _LONGEST_BACKLOG)
            await asyncio.to_thread(self._indexes[0].add, self._tokens, start)
        else:
            self._indexes[0].add(self._tokens, self._indexed)
        self._indexed = len(self._tokens)

    def guesses(self, path: Path) -> Guesses:
        ending = [*self._tokens[-LONGEST_MATCH:], *path]
        matches = [match for index in self._indexes for match in index.matches(ending)]
        place = self._follower.after(path) if self._follower else None
        if place and place.run >= LONGEST_MATCH:  # beyond what the others are measured to, so they cannot gainsay it
            return continuations([Match(self._predicted, place.position, LONGEST_MATCH)])
        if place:
            matches.append(Match(self._predicted, place.position, min(place.run + _CLIENTS_WORD, LONGEST_MATCH)))
        return continuations(matches)
