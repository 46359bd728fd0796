"""The sampler for logits on a device. It makes all its draws at once, and only ids and a few floats reach the host."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from math import log
from typing import NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import ArrayLike, DTypeLike
from torch.utils.weak import WeakIdKeyDictionary

from draftwire.engine.backends.torch.transfer import download, select_rows, upload
from draftwire.engine.sampling.draws import DRAFTED_GAP, NEGLIGIBLE, NO_TOKEN, SHARPNESS, Draws, Guesses, Picks
from draftwire.engine.sampling.noise import noise_key
from draftwire.logprobs import Logprob, TokenLogprobs
from draftwire.sampling import SamplingParams

_COLDEST = 1e-30  # a temperature that float32 can still divide by
_FARTHEST = 3e38
_BISECTIONS = 12  # for guesses, which then keep to top-k and top-p within 0.003 of a temperature


class RowSettings(NamedTuple):
    """A token's *distance* is how far its logit lies below the best, in units of temperature."""

    reals: torch.Tensor  # [rows, 3]: the temperature, the greatest distance, and top-p
    integers: torch.Tensor  # [rows, 4]: top-k, the two words of the noise's key, and the steps of a bisection
    any_noisy: bool
    any_truncated: bool  # by top-k or top-p


class SamplingKernels(Protocol):
    """The arithmetic, in float32. It is the only part that differs between torch and Triton."""

    def noisy_scores(self, logits: torch.Tensor, settings: RowSettings) -> torch.Tensor:
        """[rows, vocabulary] scores, the largest of which is the token. All are -inf unless the best is finite."""

    def largest(self, scores: torch.Tensor, sharpness: torch.Tensor, count: int) -> list[torch.Tensor]:
        """The [rows, count] ids and values of the best, and each row's sum of exp(sharpness * (score - best)).

        Ties go to the lowest id, and a score of -inf has NO_TOKEN for its id.
        """


class DeviceSampler:
    """Each call waits for the device once, at its end."""

    on_device = True

    def __init__(self, kernels: SamplingKernels) -> None:
        self._kernels = kernels
        self._passes = WeakIdKeyDictionary()  # by a pass's logits: its thread, and the event that ends it
        self._side_stream: torch.cuda.Stream | None = None

    def note_pass(self, logits: torch.Tensor) -> None:
        """The device may still be computing these logits, and another thread may ask for tokens from them."""
        if logits.is_cuda:
            self._side_stream = self._side_stream or torch.cuda.Stream(logits.device, priority=-1)
            self._passes[logits] = threading.get_ident(), torch.cuda.current_stream(logits.device).record_event()

    def sample(self, logits: torch.Tensor, draws: Draws) -> Picks:
        wanted = {draw: params.logprobs for draw, params in enumerate(draws.params) if params.logprobs is not None}
        with self._stream_for(logits):
            ids, _, _ = self._choose(logits, draws, 1, guessing=False)
            results = [ids[:, 0]]
            if wanted:
                rows = select_rows(logits, [draws.rows[draw] for draw in wanted])
                results += self._measure(rows, select_rows(ids, list(wanted)), max(wanted.values()))
            on_host, *measures = download(results)
        tokens = on_host.long().numpy()
        reports = _reports(tokens[list(wanted)].tolist(), list(wanted.values()), measures)
        logprobs = {draw: report for draw, report in zip(wanted, reports, strict=True) if tokens[draw] != NO_TOKEN}
        return Picks(tokens, logprobs)

    def guess(self, logits: torch.Tensor, draws: Draws, count: int) -> Guesses:
        with self._stream_for(logits):
            ids, scores, totals = download(self._choose(logits, draws, count, guessing=True))
        sharpness = torch.tensor([_sharpness(params) for params in draws.params], dtype=torch.float64)
        scores = scores.double()
        confidences = (sharpness[:, None] * (scores - scores[:, :1])).exp() / totals[:, None]
        return Guesses(ids.long().numpy(), confidences.masked_fill(ids == NO_TOKEN, 0).numpy())

    def score(self, logits: torch.Tensor, tokens: Sequence[int], alternatives: int) -> list[TokenLogprobs]:
        with self._stream_for(logits):
            given = _upload(tokens, np.int64, logits.device)[:, None]
            # A copy, because a view might be aligned otherwise, and so get a kernel that sums in another order.
            measures = download(self._measure(logits.clone(), given, alternatives))
        return _reports(tokens, [alternatives] * len(tokens), measures)

    @contextmanager
    def _stream_for(self, logits: torch.Tensor) -> Iterator[None]:
        """On the stream that runs the passes, another thread's work would queue behind the next pass."""
        thread, ended = self._passes.get(logits, (None, None))
        stream = None
        if ended and thread != threading.get_ident():
            ended.synchronize()  # on the host, since other threads' work for earlier passes shares the side stream
            stream = self._side_stream
        with torch.cuda.device_of(logits), torch.cuda.stream(stream):  # Triton launches on the current device
            yield

    def _choose(self, logits: torch.Tensor, draws: Draws, count: int, *, guessing: bool) -> list[torch.Tensor]:
        """What `largest` gives for the scores of each draw."""
        edited = select_rows(logits, draws.rows).float()
        _edit(edited, draws)
        scores = self._kernels.noisy_scores(edited, _settings(draws, edited, guessing=guessing))
        sharpness = _upload([_sharpness(params) for params in draws.params], np.float32, logits.device)
        return self._kernels.largest(scores, sharpness, count)

    def _measure(self, logits: torch.Tensor, tokens: torch.Tensor, alternatives: int) -> list[torch.Tensor]:
        """The logits of the [rows, 1] tokens, and then what `largest` gives for the unedited logits."""
        logits = logits.float().contiguous()
        chosen = logits.gather(1, tokens.long().clamp(min=0))[:, 0]
        return [chosen, *self._kernels.largest(logits, logits.new_ones(len(logits)), max(alternatives, 1))]


def _upload(values: ArrayLike, dtype: DTypeLike, device: torch.device) -> torch.Tensor:
    return upload(torch.from_numpy(np.array(values, dtype)), device)


def _edit(logits: torch.Tensor, draws: Draws) -> None:
    """Bias, penalties and grammar, in place. Each operation rounds once, and so alike wherever an element lies."""
    size, places, changes = logits.shape[1], [], []
    for edits in draws.edits:
        known = edits.ids < size
        places.append((np.array(edits.draws)[:, None] * size + edits.ids[known]).ravel())
        terms = np.stack(np.broadcast_arrays(edits.bias, edits.repetition, edits.penalty))
        changes.append(terms[:, :, known].reshape(3, -1))
    if places:
        index = _upload(np.concatenate(places), np.int64, logits.device)
        bias, repetition, penalty = _upload(np.concatenate(changes, axis=1), np.float32, logits.device)
        values = logits.view(-1).index_select(0, index) + bias
        values = torch.where(values > 0, values / repetition, values * repetition) - penalty
        logits.view(-1).index_copy_(0, index, values)
    for draw, allowed in draws.allowed.items():
        logits[draw].masked_fill_(_upload(~allowed, np.bool_, logits.device), -torch.inf)


def _settings(draws: Draws, logits: torch.Tensor, *, guessing: bool) -> RowSettings:
    size = logits.shape[1]
    gap, bisections = (DRAFTED_GAP, _BISECTIONS) if guessing else (NEGLIGIBLE, 0)
    reals, integers = [], []
    for params, position in zip(draws.params, draws.positions, strict=True):
        if params.temperature:
            farthest = min(gap, -log(params.min_p)) if params.min_p else gap
            reals.append((max(params.temperature, _COLDEST), farthest, params.top_p))
            integers.append((params.top_k or size, *noise_key(params.seed, position), bisections))
        else:
            reals.append((0.0, _FARTHEST, 1.0))
            integers.append((size, 0, 0, 0))
    noisy = [params for params in draws.params if params.temperature]
    return RowSettings(
        reals=_upload(reals, np.float32, logits.device),
        integers=_upload(integers, np.int64, logits.device),
        any_noisy=bool(noisy),
        any_truncated=any(params.top_k or params.top_p < 1 for params in noisy),
    )


def _sharpness(params: SamplingParams) -> float:
    """A drafter's doubt is in units of logits, and scores are in units of temperature."""
    return SHARPNESS * max(params.temperature or 1.0, _COLDEST)


def _reports(tokens: Sequence[int], counts: Sequence[int], measures: Sequence[torch.Tensor]) -> list[TokenLogprobs]:
    """From what `_measure` gave, once that is on the host."""
    reports = []
    rows = zip(tokens, counts, *(each.tolist() for each in measures), strict=True)
    for token, count, logit, ids, logits, total in rows:
        offset = logits[0] + log(total)
        best = zip(ids[:count], logits, strict=False)
        top = tuple(Logprob(each, value - offset) for each, value in best if each != NO_TOKEN)
        reports.append(TokenLogprobs(Logprob(token, logit - offset), top))
    return reports
