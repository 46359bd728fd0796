"""Norms and RoPE on queries and keys, and the writing of keys and values to the cache."""

import torch
import triton
import triton.language as tl

from draftwire.engine.backends.triton.columns import PAGES, ROW_COLUMNS, SLOT
from draftwire.engine.backends.triton.launching import blocks, launch, padded
from draftwire.engine.backends.triton.tables import Tables
from draftwire.engine.backends.triton.tiles import Tiles
from draftwire.engine.models.layers.cache.plan import PAGE
from draftwire.engine.models.layers.ops import Attention

_PAGE = tl.constexpr(PAGE)


@triton.jit
def _normed(
    values: tl.tensor, factor: tl.tensor, weights: tl.tensor, column: tl.tensor, applies: tl.tensor
) -> tl.tensor:
    if weights is not None:
        values = tl.where(applies, values * factor * tl.load(weights + column, applies, 0), values)
    return values


@triton.jit(do_not_specialize=["rows", "slots", "group", "groups", "query_rotary", "key_rotary"])
def _write(
    qkv: tl.tensor,  # [rows, HEADS + VECTORS, SIZE]
    queries: tl.tensor,
    cache: tl.tensor,  # [VECTORS, slots, STRIDE]
    table: tl.tensor,
    lists: tl.tensor,
    rotations: tl.tensor,
    query_norm: tl.tensor,
    key_norm: tl.tensor,
    rows: tl.tensor,
    slots: tl.tensor,
    group: tl.tensor,
    groups: tl.tensor,
    query_rotary: tl.tensor,
    key_rotary: tl.tensor,
    eps: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    VECTORS: tl.constexpr,  # that are written
    SIZE: tl.constexpr,
    STRIDE: tl.constexpr,
    HALF: tl.constexpr,  # of the columns that turn
    ROTATIONS: tl.constexpr,
    LARGEST: tl.constexpr,
    LANES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    lane = (tl.program_id(0).to(tl.int64) * LANES + tl.arange(0, LANES))[:, None]
    row = lane // (HEADS + VECTORS)
    head = lane % (HEADS + VECTORS)
    column = tl.arange(0, BLOCK)[None, :]
    inside = (row < rows) & (column < SIZE)
    is_query = inside & (head < HEADS)
    is_key = inside & (head >= HEADS) & (head < HEADS + KV_HEADS)
    turns = (is_query | is_key) & (column < 2 * HALF)

    own = tl.load(qkv + lane * SIZE + column, inside, 0).to(tl.float32)
    factor = tl.rsqrt(tl.sum(own * own, 1) / SIZE + eps)[:, None]
    own = _normed(_normed(own, factor, query_norm, column, is_query), factor, key_norm, column, is_key)
    across = tl.where(column < HALF, column + HALF, column - HALF)
    other = tl.load(qkv + lane * SIZE + across, turns, 0).to(tl.float32)
    other = _normed(other, factor, query_norm, across, is_query & turns)
    other = _normed(other, factor, key_norm, across, is_key & turns)

    angle = rotations + row * ROTATIONS + tl.where(head < HEADS, query_rotary, key_rotary) + tl.minimum(column, across)
    cosine = tl.load(angle, turns, 0)
    sine = tl.load(angle + HALF, turns, 0)
    own = tl.where(turns, own * cosine + tl.where(column < HALF, -other, other) * sine, own)
    tl.store(queries + (row * HEADS + head) * SIZE + column, own.to(queries.dtype.element_ty), is_query)

    # Earlier rows of the pass weigh this value by zero, which would not hide an overflow in a proposed token.
    finite = tl.where(own == own, tl.minimum(tl.maximum(own, -LARGEST), LARGEST), 0)
    stored = tl.where(is_key, own, finite).to(cache.dtype.element_ty)
    slot = tl.load(table + row * ROW_COLUMNS + SLOT, row < rows, -1)
    is_written = (slot >= 0) & (head >= HEADS)
    pages = tl.load(table + row * ROW_COLUMNS + PAGES, is_written, 0)
    frame = tl.load(lists + pages + slot // _PAGE * groups + group, is_written, 0)
    place = (head - HEADS) * slots + frame * _PAGE + slot % _PAGE
    tl.store(cache + place * STRIDE + column, stored, inside & is_written)


def write(tiles: Tiles, qkv: torch.Tensor, attention: Attention, tables: Tables) -> torch.Tensor:
    """Returns the queries."""
    cache, rows, group, groups = tables.paged(attention.cache)
    size, rotations = attention.cache.size, tables.rotations.shape[1]
    rotary = range(rotations) if attention.rotary is None else attention.rotary
    norms = attention.query_norm, attention.key_norm
    queries = cache.new_empty(len(qkv), attention.heads * size)
    block = padded(size)
    lanes = max(tiles.elements // block, 1)
    launch(
        _write,
        (blocks(qkv.numel() // size, lanes),),
        *(qkv, queries, cache, rows, tables.lists, tables.rotations),
        *(norm.weight if norm else None for norm in norms),
        *(len(qkv), cache.shape[1], group, groups, (attention.query_rotary or rotary).start, rotary.start),
        next((float(norm.eps) for norm in norms if norm), 1.0),
        *(attention.heads, attention.cache.heads, attention.new_vectors, size, cache.stride(1)),
        *(len(rotary) // 2, rotations, torch.finfo(cache.dtype).max, lanes, block),
    )
    return queries
