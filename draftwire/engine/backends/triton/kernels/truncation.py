"""Top-k and top-p without a sort, in two passes over the vocabulary, each of which is spread over the device.

Tokens rank by distance, and then by id. The first pass makes a histogram of the distances. The second drops the tokens
in the bins past the cut, and lists those that the histogram leaves in doubt. One program finds the cut among those.

Masses are integers, so their sums are exact, and the order in which the programs add them cannot matter.
"""

import torch
import triton
import triton.language as tl

from draftwire.engine.backends.torch.device_sampler import RowSettings
from draftwire.engine.backends.triton.launching import blocks, launch
from draftwire.engine.sampling.draws import NEGLIGIBLE

FAR = tl.constexpr(float("inf"))  # the distance of a token that is ruled out

_BINS = tl.constexpr(1024)  # the last of which has no end
_COLUMNS = tl.constexpr(_BINS + 1)  # of a histogram: its bins, and then the length of its row's list
_COUNTED_DISTANCE = tl.constexpr(NEGLIGIBLE)  # what the bins cover for top-k
_WEIGHED_DISTANCE = tl.constexpr(16.0)  # and for top-p alone. Most tokens lie beyond, and weigh little together.
_NEIGHBOURS = tl.constexpr(16)
_BEST_MASS = tl.constexpr(2.0**40)  # which leaves room in 63 bits for any vocabulary
_LAST_RANK = tl.constexpr(0x7F800000 << 32)  # from FAR's bits
_BLOCK = 4096
_LISTED_BLOCK = 1024


@triton.jit
def _bin(distance: tl.tensor, has_top_k: tl.tensor) -> tl.tensor:
    density = tl.where(has_top_k, _BINS / _COUNTED_DISTANCE, _BINS / _WEIGHED_DISTANCE)
    return tl.minimum(distance * density, _BINS - 1).to(tl.int32)


@triton.jit
def _mass(distance: tl.tensor) -> tl.tensor:
    return (tl.exp(-distance) * _BEST_MASS).to(tl.int64)


@triton.jit
def _share(top_p: tl.tensor, mass: tl.tensor) -> tl.tensor:
    """At least 1, so that the best token stays."""
    return tl.maximum(tl.minimum((top_p * mass.to(tl.float32)).to(tl.int64), mass), 1)


@triton.jit
def tally(histograms: tl.tensor, distance: tl.tensor, top_k: tl.tensor, top_p: tl.tensor, SIZE: tl.constexpr) -> None:
    """Add a block of a row to its histogram, which holds counts if it has top-k, and otherwise masses."""
    histogram = histograms + tl.program_id(0).to(tl.int64) * _COLUMNS
    has_top_k = top_k < SIZE
    if has_top_k:
        # Counting only the best of some neighbours spares most additions, and can only lengthen the list.
        nearest = tl.min(tl.reshape(distance, (distance.shape[0] // _NEIGHBOURS, _NEIGHBOURS)), 1)
        ones = tl.full(nearest.shape, 1, tl.int64)
        tl.atomic_add(histogram + _bin(nearest, has_top_k), ones, nearest < FAR, sem="relaxed")
    elif top_p < 1:
        bins, masses = _bin(distance, has_top_k), _mass(distance)
        tl.atomic_add(histogram + bins, masses, bins < _BINS - 1, sem="relaxed")
        tl.atomic_add(histogram + _BINS - 1, tl.sum(tl.where(bins < _BINS - 1, 0, masses), 0), sem="relaxed")


@triton.jit
def _bins_in_doubt(
    histogram: tl.tensor, top_k: tl.tensor, top_p: tl.tensor, SIZE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The first and the last, and the count or mass that is still wanted from them."""
    bins = tl.arange(0, _BINS)
    weights = tl.load(histogram + bins)
    wanted = tl.where(top_k < SIZE, top_k, _share(top_p, tl.sum(weights, 0)))
    last = tl.min(tl.where(tl.cumsum(weights, 0) >= wanted, bins, _BINS - 1), 0)
    first = tl.where(top_k < SIZE, 0, last)
    return first, last, wanted - tl.sum(tl.where(bins < first, weights, 0), 0)


@triton.jit(do_not_specialize_on_alignment=["reals", "integers"])
def _shortlist(
    scores: tl.tensor,
    distances: tl.tensor,
    histograms: tl.tensor,
    lists: tl.tensor,  # [rows, SIZE] ids, in no order
    reals: tl.tensor,
    integers: tl.tensor,
    REALS: tl.constexpr,
    INTEGERS: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    top_k, top_p = tl.load(integers + row * INTEGERS), tl.load(reals + row * REALS + 2)
    if (top_k < SIZE) | (top_p < 1):
        histogram = histograms + row * _COLUMNS
        first, last, _wanted = _bins_in_doubt(histogram, top_k, top_p, SIZE)
        token = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
        distance = tl.load(distances + row * SIZE + token, token < SIZE, FAR)
        bins = _bin(distance, top_k < SIZE)
        tl.store(scores + row * SIZE + token, -FAR, (token < SIZE) & (bins > last))
        in_doubt = ((bins >= first) & (bins <= last) & (distance < FAR)).to(tl.int32)
        start = tl.atomic_add(histogram + _BINS, tl.sum(in_doubt, 0).to(tl.int64), sem="relaxed")
        tl.store(lists + row * SIZE + start + tl.cumsum(in_doubt, 0) - 1, token, in_doubt != 0)


@triton.jit
def _listed(
    listed: tl.tensor, distances: tl.tensor, place: tl.tensor, length: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The tokens at some places of a list, their distances, and numbers that rise with their ranks."""
    token = tl.load(listed + place, place < length, 0)
    distance = tl.load(distances + token, place < length, FAR)
    return token, distance, distance.to(tl.int32, bitcast=True).to(tl.int64) << 32 | token


@triton.jit
def _weigh(
    listed: tl.tensor,
    distances: tl.tensor,
    length: tl.tensor,
    bound: tl.tensor,
    BY_MASS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The count or mass of the listed tokens that rank up to `bound`, the last of their ranks, and the next."""
    weights = tl.full((BLOCK,), 0, tl.int64)
    last = tl.full((BLOCK,), 0, tl.int64)
    following = tl.full((BLOCK,), _LAST_RANK, tl.int64)
    for start in range(0, length, BLOCK):
        _token, distance, rank = _listed(listed, distances, start + tl.arange(0, BLOCK), length)
        weights += tl.where(rank <= bound, _mass(distance) if BY_MASS else 1, 0)
        last = tl.maximum(last, tl.where(rank <= bound, rank, 0))
        following = tl.minimum(following, tl.where(rank <= bound, _LAST_RANK, rank))
    return tl.sum(weights, 0), tl.max(last, 0), tl.min(following, 0)


@triton.jit
def _rank_that_reaches(
    listed: tl.tensor,
    distances: tl.tensor,
    length: tl.tensor,
    wanted: tl.tensor,
    BY_MASS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """By a bisection whose ends move on to the nearest token, so that a short list takes few steps."""
    low = tl.full((), 0, tl.int64)
    high = tl.full((), _LAST_RANK, tl.int64)
    while low < high:
        weight, last, following = _weigh(listed, distances, length, low + (high - low) // 2, BY_MASS, BLOCK)
        high = tl.where(weight >= wanted, last, high)
        low = tl.where(weight >= wanted, low, following)
    return high


@triton.jit(do_not_specialize_on_alignment=["reals", "integers"])
def _cut(
    scores: tl.tensor,
    distances: tl.tensor,
    histograms: tl.tensor,
    lists: tl.tensor,
    reals: tl.tensor,
    integers: tl.tensor,
    REALS: tl.constexpr,
    INTEGERS: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    top_k, top_p = tl.load(integers + row * INTEGERS), tl.load(reals + row * REALS + 2)
    histogram, listed = histograms + row * _COLUMNS, lists + row * SIZE
    distances += row * SIZE
    length = tl.load(histogram + _BINS).to(tl.int32)
    if length > 1:
        _first, _last, wanted = _bins_in_doubt(histogram, top_k, top_p, SIZE)
        bound = tl.full((), _LAST_RANK, tl.int64)
        if top_k < SIZE:
            bound = _rank_that_reaches(listed, distances, length, wanted, False, BLOCK)
            mass, _last_rank, _following = _weigh(listed, distances, length, bound, True, BLOCK)
            wanted = _share(top_p, mass)
        if top_p < 1:
            bound = _rank_that_reaches(listed, distances, length, wanted, True, BLOCK)
        for start in range(0, length, BLOCK):
            place = start + tl.arange(0, BLOCK)
            token, _distance, rank = _listed(listed, distances, place, length)
            tl.store(scores + row * SIZE + token, -FAR, (place < length) & (rank > bound))


def new_histograms(logits: torch.Tensor) -> torch.Tensor:
    return logits.new_zeros(len(logits), _COLUMNS.value, dtype=torch.int64)


def truncate(scores: torch.Tensor, distances: torch.Tensor, histograms: torch.Tensor, settings: RowSettings) -> None:
    """Set to -inf the [rows, vocabulary] scores that top-k and top-p rule out, once `tally` has seen every distance."""
    (rows, size), reals, integers = scores.shape, settings.reals, settings.integers
    arrays = scores, distances, histograms, torch.empty_like(scores, dtype=torch.int32), reals, integers
    sizes = reals.stride(0), integers.stride(0), size
    launch(_shortlist, (rows, blocks(size, _BLOCK)), *arrays, *sizes, _BLOCK, num_warps=8)
    launch(_cut, (rows,), *arrays, *sizes, _LISTED_BLOCK, num_warps=8)
