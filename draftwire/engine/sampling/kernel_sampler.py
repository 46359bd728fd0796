"""The whole sampler on the Triton kernels, for many draws at once. Only ids and a few floats reach the host.

A position's token depends on its own logits and nothing else that is drawn with it.
"""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from math import exp, log

import numpy as np
import torch

from draftwire.engine.backends.torch.transfer import download, upload
from draftwire.engine.backends.triton.kernels.sampling import largest, noisy_scores
from draftwire.engine.runner import Draw, Guesses, Picks
from draftwire.engine.sampling.noise import noise_key
from draftwire.engine.sampling.sampler import DRAFTED_GAP, NEGLIGIBLE, SHARPNESS
from draftwire.sampling import SamplingParams
from draftwire.verdict import Logprob, TokenLogprobs

_COLDEST = 1e-30  # a temperature that float32 can still divide by
_FARTHEST = 3e38
_BISECTIONS = 12  # for guesses, which then keep to top-k and top-p within 0.003 of a temperature


class Drawing:
    """Its `results` are on the device, so that a runner can fetch them in one copy with whatever else it needs."""

    def __init__(self, logits: Sequence[torch.Tensor], draws: Sequence[Draw]) -> None:
        """Each draw has [positions, vocabulary] logits."""
        self._draws = draws
        self._rows = [range(*ends) for ends in pairwise(accumulate(map(len, logits), initial=0))]
        self._device = logits[0].device
        edited = torch.cat(list(logits))
        self._edit(edited)
        self.results = self._choose(edited)
        if any(draw.logprobs is not None for draw in draws):
            self.results += self._report(torch.cat(list(logits)), self.results[0][:, 0])

    def picks(self, results: Sequence[torch.Tensor]) -> list[Picks]:
        """From the results, once they are on the host."""
        ids, scores, totals, *reports = (each.tolist() for each in results)
        picks = []
        for draw, rows in zip(self._draws, self._rows, strict=True):
            tokens = draw.given or [ids[row][0] for row in rows]
            guesses = logprobs = None
            if draw.guesses:
                guesses = [_guesses(draw, ids[row], scores[row], totals[row]) for row in rows]
            if draw.logprobs is not None:
                own = zip(tokens, *(each[rows.start : rows.stop] for each in reports), strict=True)
                logprobs = [_logprobs(draw.logprobs, *report) for report in own]
            picks.append(Picks(tokens, guesses, logprobs))
        return picks

    def _edit(self, logits: torch.Tensor) -> None:
        """Each of these operations rounds once, and so alike wherever an element lies."""
        size, places, changes = logits.shape[1], [], []
        for draw, rows in zip(self._draws, self._rows, strict=True):
            if draw.edits:
                known = draw.edits.ids < size  # a drafter's vocabulary may lack the target's padding
                places.append((np.array(rows)[:, None] * size + draw.edits.ids[known]).ravel())
                changes.append(np.stack(draw.edits[1:])[:, :, known].reshape(3, -1))
        if places:
            index = self._upload(torch.from_numpy(np.concatenate(places)))
            bias, repetition, penalty = self._upload(torch.from_numpy(np.concatenate(changes, axis=1)))
            values = logits.view(-1).index_select(0, index) + bias
            values = torch.where(values > 0, values / repetition, values * repetition) - penalty
            logits.view(-1).index_copy_(0, index, values)
        for draw, rows in zip(self._draws, self._rows, strict=True):
            if draw.allowed is not None:
                logits[rows.start : rows.stop].masked_fill_(self._upload(torch.from_numpy(~draw.allowed)), -torch.inf)

    def _choose(self, logits: torch.Tensor) -> list[torch.Tensor]:
        size = logits.shape[1]
        rows = [(draw, position) for draw in self._draws for position in draw.positions]
        reals = torch.tensor([_reals(draw) for draw, _ in rows], dtype=torch.float32)
        integers = torch.tensor([_integers(draw, position, size) for draw, position in rows])
        truncated = any(
            each.params.temperature and (each.params.top_k or each.params.top_p < 1) for each in self._draws
        )
        scores = noisy_scores(logits, self._upload(reals), self._upload(integers), truncated)
        sharpness = torch.tensor([_sharpness(draw.params) for draw, _ in rows], dtype=torch.float32)
        return largest(scores, self._upload(sharpness), max(1, *(draw.guesses for draw in self._draws)))

    def _report(self, logits: torch.Tensor, drawn: torch.Tensor) -> list[torch.Tensor]:
        """From the model's own logits, before bias, penalties and temperature."""
        given = [token for draw in self._draws for token in draw.given or [-1] * len(draw.positions)]
        wanted = self._upload(torch.tensor(given))
        chosen = logits.gather(1, torch.where(wanted < 0, drawn.clamp(min=0), wanted)[:, None])[:, 0]
        count = max(1, *(draw.logprobs or 0 for draw in self._draws))
        return [chosen, *largest(logits, logits.new_ones(len(logits)), count)]

    def _upload(self, values: torch.Tensor) -> torch.Tensor:
        return upload(values, self._device)


class DeviceLogits:
    """A runner's `HeldLogits`."""

    def __init__(self, values: torch.Tensor, stream: "torch.cuda.Stream | None" = None) -> None:
        """The values are complete. `stream` is one on which no pass runs."""
        self.values = values
        self._stream = stream

    def draw(self, row: int, draw: Draw) -> Picks:
        with torch.cuda.stream(self._stream):
            return self.draw_from(self.values[row : row + 1], draw)

    def draw_from(self, logits: torch.Tensor, draw: Draw) -> Picks:
        with torch.cuda.device_of(logits):
            drawing = Drawing([logits], [draw])
            return drawing.picks(download(drawing.results))[0]


def _reals(draw: Draw) -> tuple[float, float, float]:
    params = draw.params
    if not params.temperature:
        return 0.0, _FARTHEST, 1.0
    gap = DRAFTED_GAP if draw.guesses else NEGLIGIBLE
    return max(params.temperature, _COLDEST), min(gap, -log(params.min_p)) if params.min_p else gap, params.top_p


def _integers(draw: Draw, position: int, size: int) -> tuple[int, ...]:
    params = draw.params
    top_k = params.top_k if params.temperature and params.top_k else size
    return top_k, *noise_key(params.seed, position), _BISECTIONS if draw.guesses else 0


def _sharpness(params: SamplingParams) -> float:
    """As in `Sampler.guess`, a drafter's doubt is in units of logits."""
    return SHARPNESS * max(params.temperature or 1.0, _COLDEST)


def _guesses(draw: Draw, ids: list[int], scores: list[float], total: float) -> Guesses:
    sharpness, best = _sharpness(draw.params), zip(ids[: draw.guesses], scores, strict=False)
    return [(token, exp(sharpness * (score - scores[0])) / total) for token, score in best if token >= 0]


def _logprobs(count: int, token: int, logit: float, ids: list[int], logits: list[float], total: float) -> TokenLogprobs:
    offset = logits[0] + log(total)
    top = (Logprob(each, value - offset) for each, value in zip(ids[:count], logits, strict=False) if each >= 0)
    return TokenLogprobs(Logprob(token, logit - offset), tuple(top))
