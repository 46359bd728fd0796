"""An indexer's choice of blocks. Each row is worked out by itself, and its result is a bit for each block."""

import torch
import triton
import triton.language as tl

from draftwire.engine.backends.triton.columns import LENGTH, PAGES, PATH, ROW_COLUMNS, TRUNK
from draftwire.engine.backends.triton.launching import launch, padded
from draftwire.engine.backends.triton.tables import WAVE, Tables
from draftwire.engine.backends.triton.tiles import Tiles
from draftwire.engine.models.layers.cache.plan import PAGE
from draftwire.engine.models.layers.ops import Indexer

_PAGE = tl.constexpr(PAGE)
_SCORED_ITEMS = 4096  # of the keys in a tile
_RANKED = 1024  # blocks at a time


@triton.jit(do_not_specialize=["first_row", "group", "groups", "chosen"])
def _score_blocks(
    queries: tl.tensor,
    keys: tl.tensor,  # [slots, STRIDE]
    scores: tl.tensor,  # [the wave's rows, 32 * WORDS]
    table: tl.tensor,
    lists: tl.tensor,
    first_row: tl.tensor,
    group: tl.tensor,
    groups: tl.tensor,
    chosen: tl.tensor,
    BLOCK: tl.constexpr,
    WORDS: tl.constexpr,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    STRIDE: tl.constexpr,
    LANES: tl.constexpr,
    KEYS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    row = (first_row + tl.program_id(1)).to(tl.int64)
    own = table + row * ROW_COLUMNS
    blocks = tl.minimum(tl.load(own + LENGTH) // BLOCK, 32 * WORDS)
    if blocks > chosen:
        trunk, pages, path = tl.load(own + TRUNK), tl.load(own + PAGES), tl.load(own + PATH)
        head, column = tl.arange(0, LANES)[:, None], tl.arange(0, WIDTH)[None, :]
        query = tl.load(queries + (row * HEADS + head) * SIZE + column, (head < HEADS) & (column < SIZE), 0)
        for first in range(tl.program_id(0) * KEYS, blocks, tl.num_programs(0) * KEYS):
            block = first + tl.arange(0, KEYS)
            position = (block + 1) * BLOCK - 1
            on_path = (position >= trunk) & (path > 0)  # a chain has no path, since its slots are its positions
            item = tl.where(on_path, path + (position - trunk) * groups, pages + position // _PAGE * groups)
            entry = tl.load(lists + item + group, block < blocks, 0)
            slot = tl.where(on_path, entry, entry * _PAGE + position % _PAGE).to(tl.int64)
            key = tl.load(keys + slot[:, None] * STRIDE + column, (block < blocks)[:, None] & (column < SIZE), 0)
            products = tl.dot(query, tl.trans(key), input_precision="ieee")
            total = tl.sum(tl.maximum(products, 0), 0)
            tl.store(scores + tl.program_id(1).to(tl.int64) * (32 * WORDS) + block, total, block < blocks)


@triton.jit
def _ranks(scores: tl.tensor, block: tl.tensor, blocks: tl.tensor) -> tl.tensor:
    """Such scores order as their bits do. Past the last block, a rank is -1."""
    bits = tl.load(scores + block, block < blocks, 0).to(tl.int32, bitcast=True) & 0x7FFFFFFF
    return tl.where(block < blocks, bits, -1)


@triton.jit
def _count_above(scores: tl.tensor, blocks: tl.tensor, rank: tl.tensor, RANKED: tl.constexpr) -> tl.tensor:
    counts = tl.full((RANKED,), 0, tl.int32)
    for first in range(0, blocks, RANKED):
        counts += (_ranks(scores, first + tl.arange(0, RANKED), blocks) > rank).to(tl.int32)
    return tl.sum(counts, 0)


@triton.jit(do_not_specialize=["first_row", "chosen"])
def _hide_all_but_best(
    scores: tl.tensor,
    hidden: tl.tensor,  # [rows, WORDS], zeros so far
    table: tl.tensor,
    first_row: tl.tensor,
    chosen: tl.tensor,
    BLOCK: tl.constexpr,
    WORDS: tl.constexpr,
    RANKED: tl.constexpr,
) -> None:
    row = (first_row + tl.program_id(0)).to(tl.int64)
    own = scores + tl.program_id(0).to(tl.int64) * (32 * WORDS)
    blocks = tl.minimum(tl.load(table + row * ROW_COLUMNS + LENGTH) // BLOCK, 32 * WORDS)
    if blocks > chosen:
        last = tl.full((), 0, tl.int32)  # the rank of the worst that is chosen
        bit = tl.full((), 1 << 30, tl.int32)
        for _ in range(31):
            last = tl.where(_count_above(own, blocks, (last | bit) - 1, RANKED) >= chosen, last | bit, last)
            bit = bit >> 1
        ties = chosen - _count_above(own, blocks, last, RANKED)
        for first in range(0, blocks, RANKED):
            ranks = _ranks(own, first + tl.arange(0, RANKED), blocks)
            is_tie = (ranks == last).to(tl.int32)
            loses = (ranks >= 0) & ((ranks < last) | ((ranks == last) & (tl.cumsum(is_tie, 0) > ties)))
            ties -= tl.sum(is_tie, 0)
            bits = tl.reshape(loses.to(tl.int32), (RANKED // 32, 32)) << tl.arange(0, 32)[None, :]
            word = first // 32 + tl.arange(0, RANKED // 32)
            tl.store(hidden + row * WORDS + word, tl.sum(bits, 1), word < WORDS)


def hide_blocks(tiles: Tiles, queries: torch.Tensor, indexer: Indexer, tables: Tables) -> torch.Tensor:
    """[rows, words], int32."""
    shape, (cache, table, *groups) = indexer.shape, tables.paged(indexer.cache)
    width = padded(shape.size, 16)
    hidden = queries.new_zeros(len(queries), shape.words, dtype=torch.int32)
    scores = queries.new_empty(min(len(queries), WAVE), 32 * shape.words, dtype=torch.float32)
    for first_row in range(0, len(queries), WAVE):
        rows = min(len(queries) - first_row, WAVE)
        launch(
            _score_blocks,
            (tiles.partitions, rows),
            *(queries, cache, scores, table, tables.lists, first_row, *groups, shape.chosen, shape.block, shape.words),
            *(
                shape.heads,
                shape.size,
                cache.stride(1),
                padded(shape.heads, 16),
                max(_SCORED_ITEMS // width, 16),
                width,
            ),
        )
        arguments = scores, hidden, table, first_row, shape.chosen, shape.block, shape.words, _RANKED
        launch(_hide_all_but_best, (rows,), *arguments)
    return hidden
