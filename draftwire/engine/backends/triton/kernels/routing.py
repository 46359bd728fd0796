"""A mixture of experts, around its products: choosing each row's experts, and adding up what they give."""

import torch
import triton
import triton.language as tl

from draftwire.engine.backends.triton.kernels.elementwise import sigmoid
from draftwire.engine.backends.triton.kernels.product import Assignment
from draftwire.engine.backends.triton.launching import blocks, launch, padded
from draftwire.engine.backends.triton.tiles import Tiles
from draftwire.engine.models.layers.ops import Experts

_NOTHING = tl.constexpr(float("-inf"))
_SCANNED = 256  # pairs at a time
_ROUTED = 32  # rows for a program, at most


@triton.jit
def _best(keys: tl.tensor, is_open: tl.tensor, expert: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Each row's largest open key, and the lowest expert that has it: both [rows, 1]."""
    largest = tl.max(tl.where(is_open, keys, _NOTHING), 1)[:, None]
    return largest, tl.min(tl.where(is_open & (keys == largest), expert, keys.shape[1]), 1)[:, None]


@triton.jit
def _in_best_groups(
    keys: tl.tensor, exists: tl.tensor, expert: tl.tensor, SIZE: tl.constexpr, GROUPS: tl.constexpr, KEPT: tl.constexpr
) -> tl.tensor:
    totals = tl.full(keys.shape, _NOTHING, tl.float32)
    for group in range(GROUPS):
        members = exists & (expert // SIZE == group)
        first, holder = _best(keys, members, expert)
        second, _ = _best(keys, members & (expert != holder), expert)
        totals = tl.where(members, first + second, totals)
    totals = tl.where(totals == totals, totals, _NOTHING)
    left = exists
    for _place in range(KEPT):
        _total, member = _best(totals, left, expert)
        left = left & (expert // SIZE != member // SIZE)
    return exists & ~left


@triton.jit(do_not_specialize=["rows"])
def _route(
    logits: tl.tensor,
    bias: tl.tensor,
    expert_scales: tl.tensor,
    chosen: tl.tensor,  # [rows, CHOSEN]
    shares: tl.tensor,  # likewise
    live: tl.tensor,  # how many of the rows are not padding
    rows: tl.tensor,
    scale: tl.tensor,
    EXPERTS: tl.constexpr,
    CHOSEN: tl.constexpr,
    SIGMOID: tl.constexpr,
    NORMALIZE: tl.constexpr,
    GROUPS: tl.constexpr,
    KEPT: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    RANKS: tl.constexpr,
) -> None:
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS))[:, None]
    expert = tl.arange(0, BLOCK)[None, :]
    is_open = tl.broadcast_to(expert < EXPERTS, (ROWS, BLOCK))
    keys = tl.load(logits + row * EXPERTS + expert, is_open & (row < rows), _NOTHING)
    if SIGMOID:
        scores = sigmoid(keys)
    else:
        scores = tl.exp(keys - tl.max(keys, 1)[:, None])
        scores = scores / tl.sum(scores, 1)[:, None]
    if bias is not None:
        keys = scores + tl.load(bias + expert, expert < EXPERTS, 0)
    keys = tl.where(keys == keys, keys, _NOTHING)  # a row that has overflowed must still name real experts
    if KEPT < GROUPS:
        is_open = _in_best_groups(keys, is_open, expert, EXPERTS // GROUPS, GROUPS, KEPT)

    rank = tl.arange(0, RANKS)[None, :]
    experts = tl.full((ROWS, RANKS), 0, tl.int32)
    weights = tl.full((ROWS, RANKS), 0, tl.float32)
    for place in range(CHOSEN):
        _key, best = _best(keys, is_open, expert)
        is_open = is_open & (expert != best)
        experts = tl.where(rank == place, best, experts)
        weights = tl.where(rank == place, tl.sum(tl.where(expert == best, scores, 0), 1)[:, None], weights)
    if NORMALIZE:
        weights = weights / (tl.sum(weights, 1)[:, None] + 1e-20)
    inside = (row < rows) & (rank < CHOSEN)
    if expert_scales is not None:
        weights = weights * tl.load(expert_scales + experts, inside, 0)
    tl.store(chosen + row * CHOSEN + rank, tl.where(row < tl.load(live), experts, -1), inside)
    tl.store(shares + row * CHOSEN + rank, weights * scale, inside)


@triton.jit(do_not_specialize=["rows"])
def _assign(
    chosen: tl.tensor,
    busy: tl.tensor,
    counts: tl.tensor,
    pairs: tl.tensor,
    rows: tl.tensor,
    CHOSEN: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    expert = tl.program_id(0)
    count = 0
    last = 0
    for start in range(0, rows * CHOSEN, BLOCK):
        pair = start + tl.arange(0, BLOCK)
        is_own = tl.load(chosen + pair, pair < rows * CHOSEN, -1) == expert
        tl.store(pairs + expert * rows + count + tl.cumsum(is_own.to(tl.int32), 0) - 1, pair, is_own)
        count += tl.sum(is_own.to(tl.int32), 0)
        last = tl.maximum(last, tl.max(tl.where(is_own, pair, 0), 0))
    tl.store(counts + expert, count)
    # With fewer pairs than experts, the list is as short as the pairs, and an expert takes the place of one of its own.
    tl.store(busy + tl.where(rows * CHOSEN < tl.num_programs(0), last, expert), expert, count > 0)


@triton.jit(do_not_specialize=["count"])
def _mix(
    outputs: tl.tensor,  # [pairs, WIDTH]
    shares: tl.tensor,
    result: tl.tensor,
    live: tl.tensor,
    count: tl.tensor,
    WIDTH: tl.constexpr,
    CHOSEN: tl.constexpr,
    ELEMENTS: tl.constexpr,
) -> None:
    index = tl.program_id(0).to(tl.int64) * ELEMENTS + tl.arange(0, ELEMENTS)
    is_live = index // WIDTH < tl.load(live)
    total = tl.full((ELEMENTS,), 0, tl.float32)
    for rank in range(CHOSEN):
        pair = index // WIDTH * CHOSEN + rank
        total += tl.load(shares + pair, is_live, 0) * tl.load(outputs + pair * WIDTH + index % WIDTH, is_live, 0)
    tl.store(result + index, total, index < count)


def route(tiles: Tiles, logits: torch.Tensor, experts: Experts, live: torch.Tensor) -> tuple[Assignment, torch.Tensor]:
    """From [rows, experts] logits: who multiplies what, and each pair's [rows, chosen] weight."""
    (rows, count), rule = logits.shape, experts.routing
    chosen = logits.new_empty(rows, rule.chosen, dtype=torch.int32)
    shares = logits.new_empty(rows, rule.chosen)
    together = min(max(tiles.elements // padded(count), 1), _ROUTED)
    launch(
        _route,
        (blocks(rows, together),),
        *(logits, experts.choice_bias, experts.scales, chosen, shares, live, rows, float(rule.scale)),
        *(count, rule.chosen, rule.sigmoid, rule.normalize, rule.groups, rule.kept_groups),
        *(together, padded(count), padded(rule.chosen)),
    )
    busy = chosen.new_full((min(count, chosen.numel()),), -1)
    assignment = Assignment(busy, chosen.new_empty(count), chosen.new_empty(count, rows))
    launch(_assign, (count,), chosen, *assignment, rows, rule.chosen, _SCANNED)
    return assignment, shares


def mix(tiles: Tiles, outputs: torch.Tensor, shares: torch.Tensor, live: torch.Tensor) -> torch.Tensor:
    """Each row's weighted sum, in the order of its own choice."""
    (rows, chosen), width = shares.shape, outputs.shape[1]
    result = outputs.new_empty(rows, width)
    grid = (blocks(result.numel(), tiles.elements),)
    launch(_mix, grid, outputs, shares, result, live, result.numel(), width, chosen, tiles.elements)
    return result
