"""Guesses from what followed the same tokens earlier: in the sequence, in its prediction, or in stored outputs.

Tokens are kept as the characters of a string, so that the search is `str.rfind` and needs no index.
"""

import sys
from collections import deque
from collections.abc import Iterator, Sequence
from itertools import cycle, islice
from typing import NamedTuple

import numpy as np

from draftwire.packed_trees import PackedTrees, ints
from draftwire.prediction import Follower, Prediction
from draftwire.proposal import Budget
from draftwire.sampling import Opening
from draftwire.tree import ROOT

_LONGEST_MATCH = 32  # a match is measured no further back: beyond this it is no more certain
_SHORTEST_AFTER_GUESSES = 2
_SEARCHED_TOKENS = 1 << 17  # of a sequence, from its end
_CLIENTS_WORD = 2  # a place in the prediction counts as a match this many tokens longer
_DOUBT = 2  # a match is followed to this fraction of the least chance, since a model may yet confirm it
# That a match goes on, by how long it has held.
_CERTAINTY = [length**1.5 / (length**1.5 + 3) for length in range(_LONGEST_MATCH + 1)]
_BOUNDARY = chr(sys.maxunicode)  # between stored outputs


class Match(NamedTuple):
    length: int  # of the sequence's end that it repeats
    following: str


def as_text(tokens: Sequence[int]) -> str:
    return "".join([chr(token % sys.maxunicode) for token in tokens])


class OutputStore:
    """The latest outputs, up to a number of tokens in all. A sequence sees only those with its own salt."""

    def __init__(self, capacity: int) -> None:
        self.texts: dict[int, str] = {}  # by salt
        self._capacity = capacity
        self._outputs: deque[tuple[int, int]] = deque()  # the salt and length of each
        self._size = 0

    def add(self, salt: int, tokens: Sequence[int]) -> None:
        kept = tokens[max(len(tokens) - self._capacity, 0) :]
        if len(kept) < 2:
            return
        self.texts[salt] = self.texts.get(salt, "") + as_text(kept) + _BOUNDARY
        self._outputs.append((salt, len(kept)))
        self._size += len(kept)
        while self._size > self._capacity:
            salt, length = self._outputs.popleft()
            self._size -= length
            if rest := self.texts.pop(salt)[length + 1 :]:
                self.texts[salt] = rest


class Matcher:
    """It reads `tokens`, which its owner extends."""

    def __init__(self, opening: Opening, tokens: Sequence[int], store: OutputStore | None = None) -> None:
        self._tokens = tokens
        self._store, self._salt = store, opening.salt
        self._text, self._read = "", 0
        self._predicted = opening.prediction[:_SEARCHED_TOKENS]
        self._follower = Follower(Prediction(self._predicted)) if self._predicted else None
        self._followed = opening.prompt_length

    def matches(self, path: Sequence[int], most: int) -> list[Match]:
        """For the committed tokens and then `path`. Each has up to `most` of the tokens that followed it."""
        fresh = self._tokens[max(self._read, len(self._tokens) - _SEARCHED_TOKENS) :]
        self._text = (self._text + as_text(fresh))[-_SEARCHED_TOKENS:]
        self._read = len(self._tokens)
        text, predicted = self._text + as_text(path), self._prediction(path, most)
        shortest = _SHORTEST_AFTER_GUESSES if path else 1
        if predicted and predicted.length >= _LONGEST_MATCH:  # the others are measured no further, so cannot gainsay it
            return [predicted]
        ending, found = text[-_LONGEST_MATCH:], [predicted] if predicted else []
        for position, length in _occurrences(text, ending, shortest):
            following = text[position : position + most]
            if len(following) < most:  # it has run into the end, which then goes on repeating itself
                following = "".join(islice(cycle(following), most))
            found.append(Match(length, following))
        if self._store and (stored := self._store.texts.get(self._salt)):
            for position, length in _occurrences(stored, ending, shortest):
                found.append(Match(length, stored[position : position + most].partition(_BOUNDARY)[0]))
        return [match for match in found if match.following]

    def _prediction(self, path: Sequence[int], most: int) -> Match | None:
        if not self._follower:
            return None
        self._follower.extend(self._tokens[self._followed :])
        self._followed = len(self._tokens)
        if not (place := self._follower.after(tuple(path))):
            return None
        return Match(place.run + _CLIENTS_WORD, as_text(self._predicted[place.position : place.position + most]))


def match_trees(matches: Sequence[Sequence[Match]], budgets: Sequence[Budget]) -> PackedTrees:
    """For each list of matches, a chain for each token that they say comes next.

    A node's chance here is the match's own confidence in it, given its parent.
    """
    counts, tokens, parents, confidences = [], [], [], []
    for own, budget in zip(matches, budgets, strict=True):
        count = 0
        for rank, (vote, match) in enumerate(_votes(own)[: budget.max_children]):
            parent, chance = ROOT, 1.0
            for depth, character in enumerate(match.following):
                confidence = _CERTAINTY[min(match.length + depth, _LONGEST_MATCH)] * (1 if depth else vote)
                chance *= confidence
                if chance < budget.min_chance / _DOUBT or (budget.shape and (rank, *[0] * depth) not in budget.shape):
                    break
                tokens.append(ord(character))
                parents.append(parent)
                confidences.append(confidence)
                parent, count = count, count + 1
        counts.append(count)
    return PackedTrees(ints(counts), ints(tokens), ints(parents), np.array(confidences))


def _votes(matches: Sequence[Match]) -> list[tuple[float, Match]]:
    """The longest match for each next token, with that token's share of the vote. The best comes first."""
    if len(matches) <= 1:
        return [(1.0, match) for match in matches]
    votes: dict[str, int] = {}
    longest: dict[str, Match] = {}
    for match in sorted(matches, key=lambda match: -match.length):
        token = match.following[0]
        votes[token] = votes.get(token, 0) + match.length**3  # a longer match outvotes several shorter ones
        longest.setdefault(token, match)
    total = sum(votes.values())
    return sorted([(vote / total, longest[token]) for token, vote in votes.items()], key=lambda each: -each[0])


def _occurrences(text: str, ending: str, shortest: int) -> Iterator[tuple[int, int]]:
    """Where the end of `ending` occurs before the end of `text`, and how much of it. Each is older and longer."""
    length, end = shortest, len(text) - 1
    while length <= len(ending) and (start := text.rfind(ending[-length:], 0, end)) >= 0:
        position = start + length
        while length < min(len(ending), position) and text[position - length - 1] == ending[-length - 1]:
            length += 1
        yield position, length
        length, end = length + 1, position - 1
