"""The sampler for logits on a device. It makes all its draws at once, and only ids and a few floats reach the host."""

import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from math import log
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.weak import WeakIdKeyDictionary

from draftwire.engine.backends.torch.transfer import download, select_rows, start_download, upload_all, upload_ids
from draftwire.engine.sampling.draws import DRAFTED_GAP, NEGLIGIBLE, NO_TOKEN, SHARPNESS, Draws, Edits, Guesses, Picks
from draftwire.engine.sampling.noise import noise_key
from draftwire.logprobs import Logprob, TokenLogprobs
from draftwire.sampling import SEEDS, SamplingParams

_COLDEST = 1e-30  # a temperature that float32 can still divide by
_FARTHEST = 3e38


class RowSettings(NamedTuple):
    """A token's *distance* is how far its logit lies below the best, in units of temperature."""

    reals: torch.Tensor  # [rows, 3]: the temperature, the greatest distance, and top-p
    integers: torch.Tensor  # [rows, 3]: top-k, and the two words of the noise's key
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


class _Table(NamedTuple):
    """Some parameters as arrays on the host, with a row for each."""

    params: list[SamplingParams]
    purpose: tuple[int, bool]  # the size of the vocabulary, and whether a drafter is guessing
    reals: NDArray[np.float32]  # as in `RowSettings`
    integers: NDArray[np.int64]  # likewise, with the noise's key left at 0
    sharpness: NDArray[np.float32]
    seeds: NDArray[np.uint64]
    any_noisy: bool
    any_truncated: bool
    any_logprobs: bool


class Drawing(NamedTuple):
    """Draws that the device may still be making."""

    tokens: torch.Tensor  # [draws], on the device
    finish: Callable[[], Picks]


class DeviceSampler:
    """Each call waits for the device once, at its end."""

    on_device = True

    def __init__(self, kernels: SamplingKernels) -> None:
        self._kernels = kernels
        self._passes = WeakIdKeyDictionary()  # by a pass's logits: its thread, and the event that ends it
        self._side_stream: torch.cuda.Stream | None = None
        self._latest_table: _Table | None = None

    def note_pass(self, logits: torch.Tensor) -> None:
        """The device may still be computing these logits, and another thread may ask for tokens from them."""
        if logits.is_cuda:
            self._side_stream = self._side_stream or torch.cuda.Stream(logits.device, priority=-1)
            self._passes[logits] = threading.get_ident(), torch.cuda.current_stream(logits.device).record_event()

    def sample(self, logits: torch.Tensor, draws: Draws) -> Picks:
        with self._stream_for(logits):
            results, wanted = self._draw(logits, draws)
            return _picks(download(results), wanted)

    def start(self, logits: torch.Tensor, draws: Draws) -> Drawing:
        """As `sample`, with the wait left for later."""
        with self._stream_for(logits):
            results, wanted = self._draw(logits, draws)
            arrival = start_download(results)
        return Drawing(results[0][:, 0], lambda: _picks(arrival(), wanted))

    def guess(self, logits: torch.Tensor, draws: Draws, count: int) -> Guesses:
        with self._stream_for(logits):
            table = self._table(draws, logits.shape[1], guessing=True)
            ids, scores, totals = download(self._choose(logits, draws, table, count))
        sharpness = torch.tensor([_sharpness(params) for params in draws.params_by_draw()], dtype=torch.float64)
        scores = scores.double()
        confidences = (sharpness[:, None] * (scores - scores[:, :1])).exp() / totals[:, None]
        return Guesses(ids.long().numpy(), confidences.masked_fill(ids == NO_TOKEN, 0).numpy())

    def score(self, logits: torch.Tensor, tokens: Sequence[int], alternatives: int) -> list[TokenLogprobs]:
        with self._stream_for(logits):
            given = upload_ids(tokens, logits.device)[:, None]
            # A copy, because a view might be aligned otherwise, and so get a kernel that sums in another order.
            measures = download(self._measure(logits.clone(), given, alternatives))
        return _reports(tokens, [alternatives] * len(tokens), measures)

    def _stream_for(self, logits: torch.Tensor) -> AbstractContextManager[Any]:
        """On the stream that runs the passes, another thread's work would queue behind the next pass.

        Either context also makes the device the current one, which is where Triton launches.
        """
        thread, ended = self._passes.get(logits, (None, None))
        if not ended or thread == threading.get_ident():
            return torch.cuda.device_of(logits)
        ended.synchronize()  # on the host, since other threads' work for earlier passes shares the side stream
        return torch.cuda.stream(self._side_stream)

    def _draw(self, logits: torch.Tensor, draws: Draws) -> tuple[list[torch.Tensor], dict[int, int]]:
        """The [draws, 1] ids, then what `_measure` gives; and by draw, how many alternatives are to be reported."""
        table = self._table(draws, logits.shape[1], guessing=False)
        ids, _, _ = self._choose(logits, draws, table, 1)
        if not table.any_logprobs:
            return [ids], {}
        asked = [params.logprobs for params in draws.params_by_draw()]
        wanted = {draw: count for draw, count in enumerate(asked) if count is not None}
        rows = select_rows(logits, [draws.rows[draw] for draw in wanted])
        return [ids, *self._measure(rows, select_rows(ids, list(wanted)), max(wanted.values()))], wanted

    def _table(self, draws: Draws, size: int, *, guessing: bool) -> _Table:
        """A pass mostly has the sequences of the one before, so the latest is kept."""
        params, table = list(draws.params), self._latest_table
        if not table or table.purpose != (size, guessing) or table.params != params:
            table = self._latest_table = _tabulate(params, size, guessing)
        return table

    def _choose(self, logits: torch.Tensor, draws: Draws, table: _Table, count: int) -> list[torch.Tensor]:
        """What `largest` gives for the scores of each draw."""
        counts = np.array(draws.counts or 1)
        integers = table.integers.repeat(counts, axis=0)
        if table.any_noisy:
            positions = np.array(draws.positions, np.uint64)
            integers[:, 1], integers[:, 2] = noise_key(table.seeds.repeat(counts), positions)
        arrays: list[NDArray[Any]] = [table.reals.repeat(counts, axis=0), integers, table.sharpness.repeat(counts)]
        needs_copy = draws.edits or draws.allowed or draws.rows != range(len(logits))
        if needs_copy:
            arrays += np.array(draws.rows, np.int64), *_edits(draws, logits.shape[1])
        reals, on_device, sharpness, *for_copy = upload_all(arrays, logits.device)
        if needs_copy:
            logits = _edited_rows(logits, draws, *for_copy)
        settings = RowSettings(reals, on_device, table.any_noisy, table.any_truncated)
        scores = self._kernels.noisy_scores(logits.float().contiguous(), settings)
        return self._kernels.largest(scores, sharpness, count)

    def _measure(self, logits: torch.Tensor, tokens: torch.Tensor, alternatives: int) -> list[torch.Tensor]:
        """The logits of the [rows, 1] tokens, and then what `largest` gives for the unedited logits."""
        logits = logits.float().contiguous()
        chosen = logits.gather(1, tokens.long().clamp(min=0))[:, 0]
        return [chosen, *self._kernels.largest(logits, logits.new_ones(len(logits)), max(alternatives, 1))]


def _edited_rows(logits: torch.Tensor, draws: Draws, rows: torch.Tensor, *edits: torch.Tensor) -> torch.Tensor:
    """Each draw's logits, after bias, penalties, bans and grammar. `edits` are what `_edits` gave."""
    edited = logits.index_select(0, rows).float()
    if edits:
        _edit(edited, *edits)
    for own in draws.edits:
        if own.allowed_ids is not None:
            _keep_allowed(edited, own)
    for draw, allowed in draws.allowed.items():
        edited[draw].masked_fill_(upload_all([~allowed], logits.device)[0], -torch.inf)
    return edited


def _edits(draws: Draws, size: int) -> list[NDArray[Any]]:
    """Where in the flattened logits a bias or a penalty applies, and their [3, places] terms. Nothing, if none does."""
    places, changes = [], []
    for edits in draws.edits:
        known = edits.ids < size
        places.append((np.array(edits.draws)[:, None] * size + edits.ids[known]).ravel())
        terms = np.stack(np.broadcast_arrays(edits.bias, edits.repetition, edits.penalty))
        changes.append(terms[:, :, known].reshape(3, -1))
    return [np.concatenate(places), np.concatenate(changes, axis=1, dtype=np.float32)] if places else []


def _edit(logits: torch.Tensor, places: torch.Tensor, terms: torch.Tensor) -> None:
    """In place. Each operation rounds once, and so alike wherever an element lies."""
    bias, repetition, penalty = terms
    values = logits.view(-1).index_select(0, places) + bias
    values = torch.where(values > 0, values / repetition, values * repetition) - penalty
    logits.view(-1).index_copy_(0, places, values)


def _keep_allowed(logits: torch.Tensor, edits: Edits) -> None:
    """In place, with one mask for all of a sequence's draws."""
    arrays = np.array(edits.draws, np.int64), edits.outside_allowed(logits.shape[1])
    rows, outside = upload_all(arrays, logits.device)
    logits.index_copy_(0, rows, logits.index_select(0, rows).masked_fill_(outside, -torch.inf))


def _tabulate(all_params: list[SamplingParams], size: int, guessing: bool) -> _Table:
    gap = DRAFTED_GAP if guessing else NEGLIGIBLE
    reals: list[float] = []
    top_ks = []
    for params in all_params:
        if params.temperature:
            farthest = min(gap, -log(params.min_p)) if params.min_p else gap
            reals += max(params.temperature, _COLDEST), farthest, params.top_p
            top_ks.append(params.top_k or size)
        else:
            reals += 0.0, _FARTHEST, 1.0
            top_ks.append(size)
    integers = np.zeros((len(all_params), 3), np.int64)
    integers[:, 0] = top_ks
    return _Table(
        all_params,
        purpose=(size, guessing),
        reals=np.array(reals, np.float32).reshape(-1, 3),
        integers=integers,
        sharpness=np.array([_sharpness(params) for params in all_params], np.float32),
        seeds=np.array([params.seed % SEEDS for params in all_params], np.uint64),
        any_noisy=any(reals[::3]),
        any_truncated=min(reals[2::3]) < 1 or min(top_ks) < size,
        any_logprobs=any(params.logprobs is not None for params in all_params),
    )


def _sharpness(params: SamplingParams) -> float:
    """A drafter's doubt is in units of logits, and scores are in units of temperature."""
    return SHARPNESS * max(params.temperature or 1.0, _COLDEST)


def _picks(results: Sequence[torch.Tensor], wanted: Mapping[int, int]) -> Picks:
    """From what `_draw` gave, once that is on the host."""
    ids, *measures = results
    tokens = ids.numpy()[:, 0].astype(np.int64)
    if not wanted:
        return Picks(tokens, {})
    reports = _reports(tokens[list(wanted)].tolist(), list(wanted.values()), measures)
    return Picks(tokens, {draw: each for draw, each in zip(wanted, reports, strict=True) if tokens[draw] != NO_TOKEN})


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
