"""The sampling parameters that depend on a sequence's tokens or name particular ids, as edits of the logits."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np

from draftwire.engine.sampling.draws import NO_TOKEN, Draws, Edits
from draftwire.packed_trees import NO_INTS, Ints, ints
from draftwire.sampling import Opening


class BadWords:
    """A word's last token is banned wherever the output ends in its other tokens."""

    def __init__(self, words: Sequence[tuple[int, ...]]) -> None:
        self._endings: dict[tuple[int, ...], list[int]] = defaultdict(list)  # by the tokens before them
        for word in words:
            self._endings[word[:-1]].append(word[-1])
        self._lengths = set(map(len, self._endings))
        self.memory = max(self._lengths, default=0)  # how many of the output's last tokens matter

    def banned_after(self, output: tuple[int, ...]) -> list[int]:
        banned: list[int] = []
        for length in self._lengths:
            if length <= len(output):
                banned += self._endings.get(output[len(output) - length :], ())
        return banned


class Penalties:
    """It reads `tokens`, which its owner extends."""

    def __init__(self, opening: Opening, tokens: Sequence[int]) -> None:
        self._opening = opening
        self._tokens = tokens
        self._prompt_ids = np.unique(ints(tokens[: opening.prompt_length]))
        self._generated: Counter[int] = Counter()
        self._counted = opening.prompt_length
        self._biased = ints(list(opening.sampling.logit_bias))
        self._biases = list(opening.sampling.logit_bias.values())
        self._bad_words = BadWords(opening.bad_words)
        allowed = opening.sampling.allowed_token_ids
        self._allowed = ints(list(allowed)) if allowed else None

    @classmethod
    def of(cls, opening: Opening, tokens: Sequence[int]) -> "Penalties | None":
        params = opening.sampling
        if params.logit_bias or params.penalized or params.min_tokens or opening.restricted:
            return cls(opening, tokens)
        return None

    def edits(self, draws: Sequence[int], paths: Sequence[Sequence[int]]) -> Edits:
        """Each draw follows the committed tokens and then its path, in which NO_TOKEN is one that is not known."""
        params = self._opening.sampling
        self._generated.update(self._tokens[self._counted :])
        self._counted = len(self._tokens)
        generated = ints(list(self._generated))
        assumed = [(row, token) for row, path in enumerate(paths) for token in path if token != NO_TOKEN]
        assumed_rows, assumed_tokens = np.array(assumed, np.int64).reshape(-1, 2).T

        missing = self._opening.prompt_length + params.min_tokens - len(self._tokens)
        stops = ints(list(self._opening.stop_token_ids)) if missing > 0 else NO_INTS
        bad_rows, bad_tokens = self._bad_endings(paths)
        touched = [self._biased, stops, bad_tokens]
        if params.penalized:
            touched += [self._prompt_ids, generated, assumed_tokens]
        ids = np.unique(np.concatenate(touched))

        bias = np.zeros(len(ids))
        bias[ids.searchsorted(self._biased)] = self._biases
        counts = np.zeros((len(paths), len(ids)))
        seen = np.zeros(counts.shape, bool)
        if params.penalized:
            counts[:, ids.searchsorted(generated)] = list(self._generated.values())
            np.add.at(counts, (assumed_rows, ids.searchsorted(assumed_tokens)), 1)
            seen = counts > 0
            seen[:, ids.searchsorted(self._prompt_ids)] = True
        penalty = np.where(counts > 0, params.frequency_penalty * counts + params.presence_penalty, 0.0)
        too_short = np.flatnonzero([len(path) < missing for path in paths])
        penalty[too_short[:, None], ids.searchsorted(stops)] = np.inf
        penalty[bad_rows, ids.searchsorted(bad_tokens)] = np.inf
        return Edits(draws, ids, bias, np.where(seen, params.repetition_penalty, 1.0), penalty, self._allowed)

    def _bad_endings(self, paths: Sequence[Sequence[int]]) -> tuple[Ints, Ints]:
        """Each token that would complete a bad word, and first, the path after which it would."""
        if not self._opening.bad_words:
            return NO_INTS, NO_INTS
        recent = self._tokens[max(self._opening.prompt_length, len(self._tokens) - self._bad_words.memory) :]
        banned = [self._bad_words.banned_after((*recent, *path)) for path in paths]
        rows = np.arange(len(paths)).repeat(list(map(len, banned)))
        return rows, ints([token for own in banned for token in own])


class SampledSequence(Protocol):
    opening: Opening
    tokens: list[int]
    penalties: Penalties | None


def draws_for(
    sequences: Sequence[SampledSequence],
    rows: Sequence[int],
    depths: Sequence[int],
    path_of: Callable[[int], Sequence[int]],
) -> Draws:
    """A draw for each entry, `depths` tokens past the committed ones. `path_of(draw)` gives those, if they matter."""
    params = [sequence.opening.sampling for sequence in sequences]
    positions = [len(sequence.tokens) + depth for sequence, depth in zip(sequences, depths, strict=True)]
    edited: dict[Penalties, list[int]] = {}
    for draw, sequence in enumerate(sequences):
        if sequence.penalties:
            edited.setdefault(sequence.penalties, []).append(draw)
    edits = [penalties.edits(draws, list(map(path_of, draws))) for penalties, draws in edited.items()]
    return Draws(rows, params, positions, edits)
