"""Finding where the end of a text has occurred before, in time that does not grow with the history."""

import copy
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

_GRAMS = (1, 2, 4, 8)
_RECENT = 4  # occurrences kept of each gram
LONGEST_MATCH = 32  # a match is measured no further back: beyond this it is no more certain


@dataclass(frozen=True)
class Match:
    """The `length` tokens before `position` in `text` equal the end of the sequence."""

    text: Sequence[int]
    position: int
    length: int


class SuffixIndex:
    """For each short run of tokens, the last few places that followed it, in any number of texts."""

    def __init__(self) -> None:
        self._places: dict[int, tuple[tuple[Sequence[int], int], ...]] = {}
        self._scope = b""

    def within(self, scope: bytes) -> "SuffixIndex":
        """A view that finds only what was added in the same scope. All share one table, so a scope costs nothing."""
        view = copy.copy(self)
        view._scope = scope
        return view

    def __len__(self) -> int:
        return len(self._places)

    def add(self, text: Sequence[int], start: int = 0) -> None:
        """Index `text` from `start`. It is not copied, and may grow later."""
        for position in range(start, len(text)):
            for key in self._keys(text, position):
                self._places[key] = ((text, position), *self._places.get(key, ())[: _RECENT - 1])

    def remove(self, text: Sequence[int]) -> None:
        for position in range(len(text)):
            for key in self._keys(text, position):
                if others := tuple(place for place in self._places.pop(key, ()) if place[0] is not text):
                    self._places[key] = others

    def matches(self, tokens: Sequence[int]) -> list[Match]:
        found = {}
        for key in self._keys(tokens, len(tokens)):
            for text, position in self._places.get(key, ()):
                length, limit = 0, min(LONGEST_MATCH, position, len(tokens))
                while length < limit and text[position - 1 - length] == tokens[-1 - length]:
                    length += 1
                if length:  # two grams may share a hash
                    found[id(text), position] = Match(text, position, length)
        return list(found.values())

    def _keys(self, text: Sequence[int], end: int) -> Iterator[int]:
        return (hash((self._scope, *text[end - size : end])) for size in _GRAMS if size <= end)


def continuations(matches: Sequence[Match]) -> list[tuple[int, float]]:
    """What the matches say comes next: tokens with confidences, the best first."""
    lengths = defaultdict(list)
    for match in matches:
        lengths[match.text[match.position]].append(match.length)
    # A longer match outvotes several shorter ones, and alone it is the more certain the longer it has held.
    votes = {token: sum(length**3 for length in found) for token, found in lengths.items()}
    held = {token: max(found) ** 1.5 for token, found in lengths.items()}
    guesses = [(token, vote / sum(votes.values()) * held[token] / (held[token] + 3)) for token, vote in votes.items()]
    return sorted(guesses, key=lambda guess: -guess[1])
