"""`SamplingKernels` in Triton. Each row is summed by one program, in a fixed order.

A token's *distance* is how far its logit lies below the best, in units of temperature. Tokens rank by distance, and
then by id.
"""

import torch
import triton
import triton.language as tl

from draftwire.engine.backends.torch.device_sampler import RowSettings
from draftwire.engine.backends.triton.launching import blocks, launch, padded
from draftwire.engine.sampling.noise import MULTIPLIERS, UNIFORM_BITS

_FAR = tl.constexpr(float("inf"))
_FAR_BITS = tl.constexpr(0x7F800000)
_FIRST_MULTIPLIER = tl.constexpr(MULTIPLIERS[0])
_SECOND_MULTIPLIER = tl.constexpr(MULTIPLIERS[1])
_DROPPED_BITS = tl.constexpr(32 - UNIFORM_BITS)
_UNIFORM_STEP = tl.constexpr(2.0**-UNIFORM_BITS)
_REALS = tl.constexpr(3)  # for each row; `RowSettings` lists them
_INTEGERS = tl.constexpr(4)
_WIDEST_BLOCK = 4096
_WARPS = 16  # one program reads a whole row


@triton.jit
def _mix32(values: tl.tensor) -> tl.tensor:
    values = (values ^ values >> 16) * tl.full((1,), _FIRST_MULTIPLIER, tl.uint32)
    values = (values ^ values >> 13) * tl.full((1,), _SECOND_MULTIPLIER, tl.uint32)
    return values ^ values >> 16


@triton.jit
def _perturb(
    logits: tl.tensor,
    best: tl.tensor,
    reals: tl.tensor,
    integers: tl.tensor,
    distances: tl.tensor,
    scores: tl.tensor,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    token = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    place = row * SIZE + token
    temperature = tl.load(reals + _REALS * row)
    distance = tl.load(best + row) - tl.load(logits + place, token < SIZE, 0)
    noise = tl.full((BLOCK,), 0, tl.float32)
    if temperature > 0:
        distance = distance / temperature
        low = tl.load(integers + _INTEGERS * row + 1).to(tl.uint32)
        high = tl.load(integers + _INTEGERS * row + 2).to(tl.uint32)
        bits = _mix32(_mix32(token.to(tl.uint32) ^ low) + high) >> _DROPPED_BITS
        noise = -tl.log(-tl.log((bits.to(tl.float32) + 0.5) * _UNIFORM_STEP))
    distance = tl.where(
        distance <= tl.load(reals + _REALS * row + 1), tl.abs(distance), _FAR
    )  # which takes any NaN too
    tl.store(distances + place, distance, token < SIZE)
    tl.store(scores + place, noise - distance, token < SIZE)


@triton.jit
def _ranks_before(distances: tl.tensor, tokens: tl.tensor, distance: tl.tensor, token: tl.tensor) -> tl.tensor:
    return (distances < distance) | ((distances == distance) & (tokens < token))


@triton.jit
def _weigh(
    distances: tl.tensor, distance: tl.tensor, token: tl.tensor, SIZE: tl.constexpr, BLOCK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """How many tokens rank before this one, and their mass."""
    counts = tl.full((BLOCK,), 0, tl.int32)
    masses = tl.full((BLOCK,), 0, tl.float32)
    for start in range(0, SIZE, BLOCK):
        tokens = start + tl.arange(0, BLOCK)
        own = tl.load(distances + tokens, tokens < SIZE, _FAR)
        before = _ranks_before(own, tokens, distance, token)
        counts += before.to(tl.int32)
        masses += tl.where(before, tl.exp(-own), 0)
    return tl.sum(counts, 0), tl.sum(masses, 0)


@triton.jit
def _mass_of_best(distances: tl.tensor, wanted: tl.tensor, SIZE: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    """By bisection on a distance's bits, which rise with it."""
    low = tl.full((), 0, tl.int32)
    high = tl.full((), _FAR_BITS, tl.int32)
    count = tl.full((), 0, tl.int32)
    mass = tl.full((), 0, tl.float32)
    while (high - low > 1) & (count < wanted):
        middle = low + (high - low) // 2
        nearer, their_mass = _weigh(distances, middle.to(tl.float32, bitcast=True), 0, SIZE, BLOCK)
        if nearer <= wanted:
            low = middle
            count = nearer
            mass = their_mass
        else:
            high = middle
    return mass + (wanted - count).to(tl.float32) * tl.exp(-low.to(tl.float32, bitcast=True))  # the rest tie there


@triton.jit
def _highest(values: tl.tensor, tokens: tl.tensor, SIZE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    value = tl.max(values, 0)
    return value, tl.min(tl.where(values == value, tokens, SIZE - 1), 0)


@triton.jit
def _truncate(
    distances: tl.tensor,
    scores: tl.tensor,
    reals: tl.tensor,
    integers: tl.tensor,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Top-k and top-p without a sort: while the best score is one that they rule out, drop it and all ranked after.

    That settles only the best. For a row whose runners-up matter too, a bisection first drops nearly all the others.
    """
    row = tl.program_id(0).to(tl.int64)
    distances += row * SIZE
    scores += row * SIZE
    top_p = tl.load(reals + _REALS * row + 2)
    top_k = tl.load(integers + _INTEGERS * row).to(tl.int32)
    if (top_k < SIZE) | (top_p < 1):
        bound = tl.full((), _FAR, tl.float32)
        bound_token = tl.full((), 0, tl.int32)
        most_mass = bound
        if top_p < 1:
            candidates, whole = _weigh(distances, bound, 0, SIZE, BLOCK)
            if candidates > top_k:
                whole = _mass_of_best(distances, top_k, SIZE, BLOCK)
            most_mass = top_p * whole
        near = tl.full((), 0, tl.float32)
        for _step in range(tl.load(integers + _INTEGERS * row + 3).to(tl.int32)):
            middle = (near + tl.minimum(bound, tl.load(reals + _REALS * row + 1))) / 2
            nearer, their_mass = _weigh(distances, middle, 0, SIZE, BLOCK)
            is_beyond = (nearer >= top_k) | (their_mass >= most_mass)
            bound = tl.where(is_beyond, middle, bound)
            near = tl.where(is_beyond, near, middle)
        searching = tl.full((), 1, tl.int1)
        while searching:
            leading = tl.full((BLOCK,), -_FAR, tl.float32)
            leaders = tl.full((BLOCK,), 0, tl.int32)
            for start in range(0, SIZE, BLOCK):
                tokens = start + tl.arange(0, BLOCK)
                kept = _ranks_before(tl.load(distances + tokens, tokens < SIZE, _FAR), tokens, bound, bound_token)
                own = tl.where(kept, tl.load(scores + tokens, tokens < SIZE, 0), -_FAR)
                leaders = tl.where(own > leading, tokens, leaders)
                leading = tl.maximum(own, leading)
            _score, winner = _highest(leading, leaders, SIZE)
            distance = tl.load(distances + winner)
            count, mass = _weigh(distances, distance, winner, SIZE, BLOCK)
            searching = (distance < _FAR) & (count > 0) & ((count >= top_k) | (mass >= most_mass))
            bound = tl.where(searching, distance, bound)
            bound_token = tl.where(searching, winner, bound_token)
        for start in range(0, SIZE, BLOCK):
            tokens = start + tl.arange(0, BLOCK)
            kept = _ranks_before(tl.load(distances + tokens, tokens < SIZE, _FAR), tokens, bound, bound_token)
            tl.store(scores + tokens, -_FAR, (tokens < SIZE) & ~kept)


@triton.jit(do_not_specialize=["count"])
def _largest(
    scores: tl.tensor,
    sharpness: tl.tensor,
    ids: tl.tensor,
    values: tl.tensor,
    totals: tl.tensor,
    count: tl.tensor,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    STRIDES: tl.constexpr,  # enough blocks for a row
) -> None:
    """Each lane keeps the best of every BLOCK-th score. When that is taken, only this lane's scores are read again."""
    row = tl.program_id(0).to(tl.int64)
    scores += row * SIZE
    lane = tl.arange(0, BLOCK)
    leading = tl.full((BLOCK,), -_FAR, tl.float32)
    leaders = lane
    for start in range(0, SIZE, BLOCK):
        own = tl.load(scores + start + lane, start + lane < SIZE, -_FAR)
        leaders = tl.where(own > leading, start + lane, leaders)
        leading = tl.where(own > leading, own, leading)

    best = tl.max(leading, 0)
    masses = tl.full((BLOCK,), 0, tl.float32)
    for start in range(0, SIZE, BLOCK):
        masses += tl.exp((tl.load(scores + start + lane, start + lane < SIZE, -_FAR) - best) * tl.load(sharpness + row))
    tl.store(totals + row, tl.sum(masses, 0))

    for place in range(count):
        value, token = _highest(leading, leaders, SIZE)
        tl.store(ids + row * count + place, tl.where(value > -_FAR, token, -1))
        tl.store(values + row * count + place, value)
        rivals = token % BLOCK + BLOCK * tl.arange(0, STRIDES)
        theirs = tl.load(scores + rivals, rivals < SIZE, -_FAR)
        left = (theirs < value) | ((theirs == value) & (rivals > token))
        following, follower = _highest(tl.where(left, theirs, -_FAR), rivals, SIZE)
        leading = tl.where(lane == token % BLOCK, following, leading)
        leaders = tl.where(lane == token % BLOCK, follower, leaders)


def noisy_scores(logits: torch.Tensor, settings: RowSettings) -> torch.Tensor:
    reals, integers = settings.reals, settings.integers
    rows, size = logits.shape
    block = min(padded(size), _WIDEST_BLOCK)
    distances, scores = torch.empty_like(logits), torch.empty_like(logits)
    arguments = logits, logits.amax(dim=1), reals, integers, distances, scores, size, block
    launch(_perturb, (rows, blocks(size, block)), *arguments, num_warps=_WARPS)
    if settings.any_truncated:
        launch(_truncate, (rows,), distances, scores, reals, integers, size, block, num_warps=_WARPS)
    return scores


def largest(scores: torch.Tensor, sharpness: torch.Tensor, count: int) -> list[torch.Tensor]:
    rows, size = scores.shape
    block = min(padded(size), _WIDEST_BLOCK)
    results = [scores.new_empty(rows, count, dtype=torch.int32), scores.new_empty(rows, count), scores.new_empty(rows)]
    strides = padded(blocks(size, block), 2)
    launch(_largest, (rows,), scores, sharpness, *results, count, size, block, strides, num_warps=_WARPS)
    return results
