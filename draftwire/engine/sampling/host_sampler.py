"""The sampler for logits in the host's memory. It looks closely only at the few tokens that could be chosen."""

from collections.abc import Iterator, Sequence
from math import log

import numpy as np
import torch
from numpy.typing import NDArray

from draftwire.engine.sampling.draws import DRAFTED_GAP, NEGLIGIBLE, NO_TOKEN, SHARPNESS, Draws, Guesses, Picks
from draftwire.engine.sampling.noise import NOISE_RANGE, gumbel
from draftwire.logprobs import Logprob, TokenLogprobs
from draftwire.packed_trees import Floats, Ints, ints
from draftwire.sampling import SamplingParams

Row = NDArray[np.float32]  # [vocabulary]

_CONTENDERS = 9.0  # how far behind its best guess a greedy drafter looks for the others


class HostSampler:
    on_device = False

    def sample(self, logits: torch.Tensor, draws: Draws) -> Picks:
        rows = _on_host(logits)
        tokens, logprobs, all_params = [], {}, draws.params_by_draw()
        for draw, edited in enumerate(_edited(rows, draws)):
            params = all_params[draw]
            token = _sample(edited, params, draws.positions[draw])
            tokens.append(token)
            if params.logprobs is not None and token != NO_TOKEN:
                logprobs[draw] = _logprobs(rows[draws.rows[draw]], token, params.logprobs)
        return Picks(ints(tokens), logprobs)

    def guess(self, logits: torch.Tensor, draws: Draws, count: int) -> Guesses:
        shape, all_params = (len(draws.rows), count), draws.params_by_draw()
        guesses = Guesses(np.full(shape, NO_TOKEN), np.zeros(shape))
        for draw, edited in enumerate(_edited(_on_host(logits), draws)):
            if np.isfinite(best := edited.max()):
                ids, scores = _contenders(edited, best, all_params[draw], draws.positions[draw], count)
                weights = np.exp(SHARPNESS * (scores - scores.max()))
                order = _largest(scores, count)
                guesses.tokens[draw, : len(order)] = ids[order]
                guesses.confidences[draw, : len(order)] = weights[order] / weights.sum()
        return guesses

    def score(self, logits: torch.Tensor, tokens: Sequence[int], alternatives: int) -> list[TokenLogprobs]:
        return [_logprobs(row, token, alternatives) for row, token in zip(_on_host(logits), tokens, strict=True)]


def _on_host(logits: torch.Tensor) -> NDArray[np.float32]:
    return logits.float().cpu().numpy()


def _edited(rows: NDArray[np.float32], draws: Draws) -> Iterator[Row]:
    """Each draw's logits, after bias, penalties, bans and grammar."""
    places = {draw: (edits, place) for edits in draws.edits for place, draw in enumerate(edits.draws)}
    for draw, index in enumerate(draws.rows):
        row = rows[index]
        if draw in places or draw in draws.allowed:
            row = row.copy()
        if draw in places:
            edits, place = places[draw]
            known = slice(edits.ids.searchsorted(len(row)))
            values, repetition = row[edits.ids[known]], edits.repetition[place, known]
            # Each step rounds to float32, and seeded outputs depend on that.
            values += edits.bias[known]
            values *= np.where(values > 0, 1 / repetition, repetition)
            values -= edits.penalty[place, known]
            row[edits.ids[known]] = values
            if edits.allowed_ids is not None:
                row[edits.outside_allowed(len(row))] = -np.inf
        if draw in draws.allowed:
            row[~draws.allowed[draw]] = -np.inf
        yield row


def _sample(row: Row, params: SamplingParams, position: int) -> int:
    best = int(row.argmax())
    if not np.isfinite(row[best]):
        return NO_TOKEN
    if params.temperature == 0:
        return best
    ids, scores = _perturb(row, params, position, NEGLIGIBLE if params.top_p < 1 else NOISE_RANGE)
    return int(ids[scores.argmax()])


def _contenders(row: Row, best: float, params: SamplingParams, position: int, count: int) -> tuple[Ints, Floats]:
    """The tokens that a drafter might guess, and their scores in units of logits."""
    if params.temperature:
        ids, scores = _perturb(row, params, position, DRAFTED_GAP)
        # The noise is shared, so the only doubt is how the target's logits differ.
        return ids, scores * params.temperature
    ids = np.flatnonzero(row >= best - _CONTENDERS)
    if len(ids) < count:
        # Most of a reduced vocabulary's logits tie at -inf, and would make the partition fifty times slower.
        ids = np.flatnonzero(row >= _kth_largest(row[row > -np.inf], count))
    return ids, row[ids].astype(np.float64)


def _perturb(row: Row, params: SamplingParams, position: int, gap: float) -> tuple[Ints, Floats]:
    """The tokens within `gap` of the best that could be chosen, by ascending id, and their scores with noise."""
    if params.min_p:
        gap = min(gap, -log(params.min_p))
    best = row.max()
    ids = np.flatnonzero(row >= best - np.float32(gap * params.temperature))
    scaled = (row[ids].astype(np.float64) - best) / params.temperature
    keep = min(params.top_k or len(ids), len(ids))
    if params.top_p < 1:
        mass = np.cumsum(np.exp(np.sort(scaled)[::-1][:keep]))
        keep = int(np.searchsorted(mass, params.top_p * mass[-1])) + 1
    if keep < len(ids):
        kept = _largest_by_index(scaled, keep)
        ids, scaled = ids[kept], scaled[kept]
    return ids, scaled + gumbel(params.seed, position, ids)


def _logprobs(row: Row, token: int, alternatives: int) -> TokenLogprobs:
    shifted = row.astype(np.float64) - row.max()
    logprobs = shifted - np.log(np.exp(shifted).sum())
    top = _largest(logprobs, alternatives).tolist() if alternatives else []
    return TokenLogprobs(Logprob(token, float(logprobs[token])), tuple(Logprob(i, float(logprobs[i])) for i in top))


def _kth_largest(values: NDArray[np.floating], count: int) -> float:
    index = max(len(values) - count, 0)
    return float(np.partition(values, index)[index])


def _largest_by_index(values: Floats, count: int) -> Ints:
    """The indices of the `count` largest values, ascending. Ties take the lowest index."""
    threshold = _kth_largest(values, count)
    kept = values > threshold
    kept[np.flatnonzero(values == threshold)[: count - np.count_nonzero(kept)]] = True
    return np.flatnonzero(kept)


def _largest(values: Floats, count: int) -> Ints:
    """The same, the largest first."""
    kept = _largest_by_index(values, count)
    return kept[np.argsort(-values[kept], kind="stable")]
