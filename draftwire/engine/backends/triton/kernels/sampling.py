"""`SamplingKernels` in Triton. A row is cut into blocks, each with a program, and their sums are added in order.

A token's *distance* is how far its logit lies below the best, in units of temperature.
"""

import torch
import triton
import triton.language as tl

from draftwire.engine.backends.torch.device_sampler import RowSettings
from draftwire.engine.backends.triton.kernels.truncation import FAR, new_histograms, tally, truncate
from draftwire.engine.backends.triton.launching import blocks, launch, padded
from draftwire.engine.sampling.noise import MULTIPLIERS, UNIFORM_BITS

_FIRST_MULTIPLIER = tl.constexpr(MULTIPLIERS[0])
_SECOND_MULTIPLIER = tl.constexpr(MULTIPLIERS[1])
_DROPPED_BITS = tl.constexpr(32 - UNIFORM_BITS)
_UNIFORM_STEP = tl.constexpr(2.0**-UNIFORM_BITS)
_BLOCK = 4096
_WARPS = 8


@triton.jit
def _mix32(values: tl.tensor) -> tl.tensor:
    values = (values ^ values >> 16) * tl.full((1,), _FIRST_MULTIPLIER, tl.uint32)
    values = (values ^ values >> 13) * tl.full((1,), _SECOND_MULTIPLIER, tl.uint32)
    return values ^ values >> 16


@triton.jit(do_not_specialize_on_alignment=["reals", "integers"])
def _perturb(
    logits: tl.tensor,
    best: tl.tensor,
    distances: tl.tensor,
    scores: tl.tensor,
    histograms: tl.tensor,  # if any row has top-k or top-p
    reals: tl.tensor,
    integers: tl.tensor,
    REALS: tl.constexpr,  # for each row; `RowSettings` lists them
    INTEGERS: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    reals += row * REALS
    integers += row * INTEGERS
    token = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    place = row * SIZE + token
    temperature = tl.load(reals)
    distance = tl.load(best + row) - tl.load(logits + place, token < SIZE, -FAR)
    noise = tl.full((BLOCK,), 0, tl.float32)
    if temperature > 0:
        distance = distance / temperature
        low = tl.load(integers + 1).to(tl.uint32)
        high = tl.load(integers + 2).to(tl.uint32)
        bits = _mix32(_mix32(token.to(tl.uint32) ^ low) + high) >> _DROPPED_BITS
        noise = -tl.log(-tl.log((bits.to(tl.float32) + 0.5) * _UNIFORM_STEP))
    distance = tl.where(distance <= tl.load(reals + 1), tl.abs(distance), FAR)  # which takes any NaN too
    tl.store(scores + place, noise - distance, token < SIZE)
    if histograms is not None:
        tl.store(distances + place, distance, token < SIZE)
        tally(histograms, distance, tl.load(integers), tl.load(reals + 2), SIZE)


@triton.jit
def _highest(values: tl.tensor, tokens: tl.tensor, SIZE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    value = tl.max(values, 0)
    return value, tl.min(tl.where(values == value, tokens, SIZE - 1), 0)


@triton.jit(do_not_specialize_on_alignment=["sharpness"])
def _summarize(
    scores: tl.tensor,
    sharpness: tl.tensor,
    block_ids: tl.tensor,  # these three are [rows, blocks]
    block_values: tl.tensor,
    block_totals: tl.tensor,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    tokens = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    own = tl.load(scores + row * SIZE + tokens, tokens < SIZE, -FAR)
    value, token = _highest(own, tokens, SIZE)
    total = tl.sum(tl.exp((own - value) * tl.load(sharpness + row)), 0)
    place = row * tl.num_programs(1) + tl.program_id(1)
    tl.store(block_ids + place, token)
    tl.store(block_values + place, value)
    tl.store(block_totals + place, tl.where(value == -FAR, 0, total))


@triton.jit(do_not_specialize=["count"], do_not_specialize_on_alignment=["sharpness"])
def _largest(
    scores: tl.tensor,
    sharpness: tl.tensor,
    block_ids: tl.tensor,
    block_values: tl.tensor,
    block_totals: tl.tensor,
    ids: tl.tensor,
    values: tl.tensor,
    totals: tl.tensor,
    count: tl.tensor,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    LANES: tl.constexpr,  # enough for a row's blocks
) -> None:
    """Each lane keeps the best of one block. When that is taken, only this block is read again."""
    BLOCKS: tl.constexpr = (SIZE + BLOCK - 1) // BLOCK
    row = tl.program_id(0).to(tl.int64)
    lane = tl.arange(0, LANES)
    leaders = tl.load(block_ids + row * BLOCKS + lane, lane < BLOCKS, 0)
    leading = tl.load(block_values + row * BLOCKS + lane, lane < BLOCKS, -FAR)
    shares = tl.exp((leading - tl.max(leading, 0)) * tl.load(sharpness + row))
    tl.store(totals + row, tl.sum(shares * tl.load(block_totals + row * BLOCKS + lane, lane < BLOCKS, 0), 0))

    for place in range(count):
        value, token = _highest(leading, leaders, SIZE)
        tl.store(ids + row * count + place, tl.where(value > -FAR, token, -1))
        tl.store(values + row * count + place, value)
        if place + 1 < count:
            rivals = token // BLOCK * BLOCK + tl.arange(0, BLOCK)
            theirs = tl.load(scores + row * SIZE + rivals, rivals < SIZE, -FAR)
            left = (theirs < value) | ((theirs == value) & (rivals > token))
            following, follower = _highest(tl.where(left, theirs, -FAR), rivals, SIZE)
            leading = tl.where(lane == token // BLOCK, following, leading)
            leaders = tl.where(lane == token // BLOCK, follower, leaders)


def noisy_scores(logits: torch.Tensor, settings: RowSettings) -> torch.Tensor:
    reals, integers = settings.reals, settings.integers
    rows, size = logits.shape
    scores, distances, histograms = torch.empty_like(logits), None, None
    if settings.any_truncated:
        distances, histograms = torch.empty_like(logits), new_histograms(logits)
    launch(
        _perturb,
        (rows, blocks(size, _BLOCK)),
        *(logits, logits.amax(dim=1), distances, scores, histograms),
        *(reals, integers, reals.stride(0), integers.stride(0), size, _BLOCK),
        num_warps=_WARPS,
    )
    if distances is not None and histograms is not None:
        truncate(scores, distances, histograms, settings)
    return scores


def largest(scores: torch.Tensor, sharpness: torch.Tensor, count: int) -> list[torch.Tensor]:
    rows, size = scores.shape
    grid = rows, blocks(size, _BLOCK)
    summaries = scores.new_empty(grid, dtype=torch.int32), scores.new_empty(grid), scores.new_empty(grid)
    launch(_summarize, grid, scores, sharpness, *summaries, size, _BLOCK, num_warps=_WARPS)
    results = [scores.new_empty(rows, count, dtype=torch.int32), scores.new_empty(rows, count), scores.new_empty(rows)]
    lanes = padded(grid[1], 2)
    launch(_largest, (rows,), scores, sharpness, *summaries, *results, count, size, _BLOCK, lanes, num_warps=_WARPS)
    return results
