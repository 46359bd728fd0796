"""Keeping an output's place in the text that the client predicted: for the drafter's guesses, and for the usage."""

from bisect import bisect_left
from collections import defaultdict, deque
from collections.abc import Iterable, Sequence
from typing import NamedTuple

_GRAMS = (8, 3, 1)  # by which a lost place is found again, the surest first
_SURE = 3  # a run this long is no accident


class Place(NamedTuple):
    position: int  # of the token that should come next
    run: int  # how many tokens before it are known to match


class Prediction:
    def __init__(self, tokens: Sequence[int]) -> None:
        self.tokens = tuple(tokens)
        self._places: dict[int, list[int]] = defaultdict(list)
        for size in _GRAMS:
            for end in range(size, len(tokens) + 1):
                self._places[hash(self.tokens[end - size : end])].append(end)

    def find(self, ending: tuple[int, ...], start: int) -> Place | None:
        """What follows the longest end of `ending`: the next time from `start` on, or else the last time before."""
        for size in _GRAMS:
            if size <= len(ending) and (ends := self._places.get(hash(ending[-size:]))):
                end, run = ends[min(bisect_left(ends, start), len(ends) - 1)], 0
                while run < min(end, len(ending)) and self.tokens[end - 1 - run] == ending[-1 - run]:
                    run += 1
                return Place(end, run)
        return None


class Follower:
    """A file repeats itself, so the place is carried along, and is looked up only when the output departs from it."""

    def __init__(self, prediction: Prediction) -> None:
        self._prediction = prediction
        self._place: Place | None = Place(0, 0)
        self._last_sure = 0
        self._ending: deque[int] = deque(maxlen=max(_GRAMS))
        self._followed: set[int] = set()

    @property
    def accepted(self) -> int:
        return len(self._followed)

    @property
    def rejected(self) -> int:
        return len(self._prediction.tokens) - self.accepted

    def extend(self, tokens: Iterable[int]) -> None:
        for token in tokens:
            self._ending.append(token)
            self._place = self._along((token,)) or self._prediction.find(tuple(self._ending), self._last_sure)
            if self._place and self._place.run >= min(_SURE, len(self._ending)):
                self._last_sure = self._place.position
                self._followed.update(range(self._last_sure - min(self._place.run, max(_GRAMS)), self._last_sure))

    def after(self, path: tuple[int, ...]) -> Place | None:
        """The place once `path` has been written, if the prediction has that next, and more."""
        place = self._along(path)
        return place if place and place.position < len(self._prediction.tokens) else None

    def _along(self, path: tuple[int, ...]) -> Place | None:
        if not self._place:
            return None
        start, run = self._place
        end = start + len(path)
        return Place(end, run + len(path)) if self._prediction.tokens[start:end] == path else None
