"""The one sampler, used by the target to choose tokens and by drafters to guess them."""

from collections import Counter
from collections.abc import Sequence
from math import log
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from draftwire.engine.runner import Draw, Edits
from draftwire.engine.sampling.noise import NOISE_RANGE, gumbel
from draftwire.errors import DraftwireError
from draftwire.sampling import Opening
from draftwire.verdict import Logprob, TokenLogprobs

Logits = NDArray[np.float32]

UNKNOWN = -1  # in a path, a token that has yet to be guessed

NEGLIGIBLE = 40.0  # a million tokens this far behind the best weigh under 1e-11 together
_CONTENDERS = 9.0  # how far behind its best guess a greedy drafter looks for the others
DRAFTED_GAP = 12.0  # the same with noise, in units of temperature
SHARPNESS = 1.25  # the target's best token is the drafter's more often than the drafter's softmax says


class Constraint(Protocol):
    def allowed(self) -> NDArray[np.bool_]: ...

    def commit(self, token: int) -> None: ...


class Sampler:
    """The order is bias, penalties, grammar, temperature, min-p, top-k, top-p, noise."""

    def __init__(self, opening: Opening, constraint: Constraint | None = None) -> None:
        self.opening = opening
        self.tokens = list(opening.tokens[: opening.prompt_length])
        self._params = opening.sampling
        self.constraint = constraint
        self._prompt_ids = np.unique(self.tokens)
        self._generated: Counter[int] = Counter()
        self._bias = np.array(list(self._params.logit_bias.items()), np.float64).reshape(-1, 2).T
        for token in opening.tokens[opening.prompt_length :]:
            self.commit(token)

    @property
    def finished(self) -> bool:
        stopped = len(self.tokens) > len(self.opening.tokens) and self.tokens[-1] in self.opening.stop_token_ids
        return stopped or len(self.tokens) >= self.opening.max_length

    def commit(self, token: int) -> None:
        self.tokens.append(token)
        self._generated[token] += 1
        if self.constraint:
            self.constraint.commit(token)

    def sample(self, logits: Logits) -> int:
        """The next token, from [vocabulary] logits."""
        logits = self._process(logits, ())
        if not np.isfinite(logits[best := int(logits.argmax())]):
            raise DraftwireError("the model's logits are not finite, or every token is ruled out")
        if self._params.temperature == 0:
            return best
        ids, scores = self._perturb(logits, len(self.tokens), NEGLIGIBLE if self._params.top_p < 1 else NOISE_RANGE)
        return int(ids[scores.argmax()])

    def guess(self, logits: Logits, assumed: Sequence[int], count: int) -> list[tuple[int, float]]:
        """A drafter's best `count` tokens to follow the committed and `assumed` ones, each with a confidence."""
        logits = self._process(logits, assumed)
        if not np.isfinite(best := logits.max()):
            return []
        if self._params.temperature == 0:
            ids = np.flatnonzero(logits >= best - _CONTENDERS)
            if len(ids) < count:
                # Most of a reduced vocabulary's logits tie at -inf, and would make the partition fifty times slower.
                ids = np.flatnonzero(logits >= _kth_largest(logits[logits > -np.inf], count))
            scores = logits[ids].astype(np.float64)
        else:
            ids, scores = self._perturb(logits, len(self.tokens) + len(assumed), DRAFTED_GAP)
            # The noise is shared, so the only doubt is how the target's logits differ: that is in units of logits.
            scores *= self._params.temperature
        weights = np.exp(SHARPNESS * (scores - scores.max()))
        order = _largest(scores, count)
        order = order[np.isfinite(scores[order])]
        return list(zip(ids[order].tolist(), (weights[order] / weights.sum()).tolist(), strict=True))

    def draw(self, paths: Sequence[Sequence[int]]) -> Draw:
        """For a device to sample after each of these continuations. The grammar is not in it."""
        return Draw(self._params, [len(self.tokens) + len(path) for path in paths], self._edits(paths))

    def _edits(self, paths: Sequence[Sequence[int]]) -> Edits | None:
        """What `_process` does, as data."""
        params = self._params
        missing = self.opening.prompt_length + params.min_tokens - len(self.tokens)
        if not (params.logit_bias or params.penalized or missing > 0):
            return None
        biased, generated = self._bias[0].astype(np.int64), np.fromiter(self._generated, np.int64)
        stops = np.fromiter(self.opening.stop_token_ids if missing > 0 else (), np.int64)
        assumed = [(row, token) for row, path in enumerate(paths) for token in path if token != UNKNOWN]
        rows, tokens = np.array(assumed, np.int64).reshape(-1, 2).T
        ids = np.unique(np.concatenate([biased, stops, *([self._prompt_ids, generated, tokens] * params.penalized)]))

        bias, counts = np.zeros((2, len(paths), len(ids)), np.float32)
        bias[:, ids.searchsorted(biased)] = self._bias[1]
        seen = np.zeros(counts.shape, bool)
        if params.penalized:
            counts[:, ids.searchsorted(generated)] = list(self._generated.values())
            np.add.at(counts, (rows, ids.searchsorted(tokens)), 1)
            seen = counts > 0
            seen[:, ids.searchsorted(self._prompt_ids)] = True
        penalty = np.where(counts > 0, params.frequency_penalty * counts + params.presence_penalty, 0)
        too_short = np.flatnonzero([len(path) < missing for path in paths])
        penalty[too_short[:, None], ids.searchsorted(stops)] = np.inf
        repetition = np.where(seen, params.repetition_penalty, 1)
        return Edits(ids, bias, repetition.astype(np.float32), penalty.astype(np.float32))

    def _process(self, logits: Logits, assumed: Sequence[int]) -> Logits:
        params = self._params
        too_short = len(self.tokens) + len(assumed) - self.opening.prompt_length < params.min_tokens
        if not (params.logit_bias or params.penalized or too_short or self.constraint):
            return logits
        logits = logits.copy()
        logits[self._bias[0].astype(np.intp)] += self._bias[1]
        if params.penalized:
            counts = self._generated + Counter(assumed) if assumed else self._generated
            generated = np.fromiter(counts, np.intp)
            seen, penalty = np.union1d(self._prompt_ids, generated), params.repetition_penalty
            logits[seen] *= np.where(logits[seen] > 0, 1 / penalty, penalty)
            logits[generated] -= (
                params.frequency_penalty * np.fromiter(counts.values(), np.intp) + params.presence_penalty
            )
        if too_short:
            logits[list(self.opening.stop_token_ids)] = -np.inf
        if self.constraint:
            logits[~self.constraint.allowed()] = -np.inf
        return logits

    def _perturb(self, logits: Logits, position: int, gap: float) -> tuple[NDArray[np.intp], NDArray[np.float64]]:
        """The tokens within `gap` of the best that could be chosen, by ascending id, and their scores with noise."""
        params = self._params
        gap = min(gap, -log(params.min_p) if params.min_p else np.inf)
        best = logits.max()
        ids = np.flatnonzero(logits >= best - np.float32(gap * params.temperature))
        scaled = (logits[ids].astype(np.float64) - best) / params.temperature
        keep = min(params.top_k or len(ids), len(ids))
        if params.top_p < 1:
            mass = np.cumsum(np.exp(np.sort(scaled)[::-1][:keep]))
            keep = int(np.searchsorted(mass, params.top_p * mass[-1])) + 1
        if keep < len(ids):
            kept = _largest_by_index(scaled, keep)
            ids, scaled = ids[kept], scaled[kept]
        return ids, scaled + gumbel(params.seed, position, ids)


def token_logprobs(logits: Logits, token: int, alternatives: int) -> TokenLogprobs:
    """From the model's own logits, before bias, penalties and temperature."""
    shifted = logits.astype(np.float64) - logits.max()
    logprobs = shifted - np.log(np.exp(shifted).sum())
    top = _largest(logprobs, alternatives).tolist() if alternatives else []
    return TokenLogprobs(Logprob(token, float(logprobs[token])), tuple(Logprob(i, float(logprobs[i])) for i in top))


def _kth_largest(values: NDArray[np.floating], count: int) -> float:
    index = max(len(values) - count, 0)
    return float(np.partition(values, index)[index])


def _largest_by_index(values: NDArray[np.float64], count: int) -> NDArray[np.intp]:
    """The indices of the `count` largest values, ascending. Ties take the lowest index."""
    threshold = _kth_largest(values, count)
    kept = values > threshold
    kept[np.flatnonzero(values == threshold)[: count - np.count_nonzero(kept)]] = True
    return np.flatnonzero(kept)


def _largest(values: NDArray[np.float64], count: int) -> NDArray[np.intp]:
    """The same, the largest first."""
    kept = _largest_by_index(values, count)
    return kept[np.argsort(-values[kept], kind="stable")]
