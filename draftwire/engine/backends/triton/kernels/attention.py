"""Paged attention, in which a row sums its keys in an order that depends only on their positions.

Keys are cut into tiles by position, and runs of tiles are dealt out to a fixed number of partitions. Each partition is
summed in order by one program, and then the partitions are. A tile in which a row sees nothing leaves its sums as they
were, to the bit. So rows can share the tiles of their trunk; past those, each node of a tree gathers its own ancestors
into the lanes where plain decoding would find them. A tree mask would leave them in other lanes, and round otherwise.
"""

import torch
import triton
import triton.language as tl

from draftwire.engine.backends.triton.columns import (
    BLOCK_COLUMNS,
    BRANCHES,
    FIRST,
    LENGTH,
    MEMBERS,
    PAGES,
    PATH,
    ROW_COLUMNS,
    TRUNK,
    WHOLE,
)
from draftwire.engine.backends.triton.kernels.elementwise import tanh
from draftwire.engine.backends.triton.launching import blocks, launch, padded
from draftwire.engine.backends.triton.tables import WAVE, Tables
from draftwire.engine.backends.triton.tiles import Tiles
from draftwire.engine.models.layers.cache.plan import PAGE
from draftwire.engine.models.layers.ops import Attention

_PAGE = tl.constexpr(PAGE)
_LOWEST = tl.constexpr(-1e30)  # finite, so that a peak less itself is 0
_USUAL_HEAD = 128
_LATENT_HEADS = 16  # in a program


@triton.jit
def _tiles_before(tile: tl.tensor, RUN: tl.constexpr, PARTITIONS: tl.constexpr) -> tl.tensor:
    """How many of them this program's partition has."""
    of_last_run = tile % (RUN * PARTITIONS) - tl.program_id(0) * RUN
    return tile // (RUN * PARTITIONS) * RUN + tl.minimum(tl.maximum(of_last_run, 0), RUN)


@triton.jit
def _slots_seen(rows: tl.tensor, live: tl.tensor, MASK: tl.constexpr) -> tl.tensor:
    """Of some rows of the table. Only an image's rows have a WHOLE that lies further on in the trunk."""
    end = tl.load(rows + (WHOLE if MASK == "BLOCK_FULL" else LENGTH), live, 0)
    if MASK == "IMAGE_FULL":
        end = tl.where(end <= tl.load(rows + TRUNK, live, 0), tl.load(rows + WHOLE, live, 0), end)
    return end


@triton.jit(do_not_specialize=["wave", "first_row", "slots", "group", "groups", "window"])
def _attend(
    queries: tl.tensor,
    cache: tl.tensor,  # [vectors, slots, STRIDE]
    sums: tl.tensor,  # [the wave's rows * heads, PARTITIONS, SIZE]
    peaks: tl.tensor,
    totals: tl.tensor,
    table: tl.tensor,
    lists: tl.tensor,
    block_table: tl.tensor,
    waves: tl.tensor,  # each one's first block
    hidden: tl.tensor,  # [rows, WORDS], with a bit for each of an indexer's blocks; or None
    wave: tl.tensor,
    first_row: tl.tensor,
    slots: tl.tensor,
    group: tl.tensor,
    groups: tl.tensor,
    window: tl.tensor,
    scale: tl.tensor,
    INDEXED: tl.constexpr,  # positions in each of those
    WORDS: tl.constexpr,
    CAP: tl.constexpr,
    MASK: tl.constexpr,
    KV_HEADS: tl.constexpr,
    QUERIES: tl.constexpr,  # heads for each of those
    REPEATS: tl.constexpr,  # how many of those are the same head in the cache
    FIRST_VALUE: tl.constexpr,
    SIZE: tl.constexpr,
    STRIDE: tl.constexpr,
    LANES: tl.constexpr,
    KEYS: tl.constexpr,
    RUN: tl.constexpr,  # tiles
    PARTITIONS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    partition = tl.program_id(0)
    kv_head = tl.program_id(1)
    keys = cache + (kv_head // REPEATS).to(tl.int64) * slots * STRIDE
    values = cache + (FIRST_VALUE + kv_head // REPEATS).to(tl.int64) * slots * STRIDE
    member = tl.arange(0, LANES) // QUERIES
    head = kv_head * QUERIES + tl.arange(0, LANES) % QUERIES
    column = tl.arange(0, BLOCK)[None, :]

    block = tl.load(waves + wave) + tl.program_id(2)
    while block < tl.load(waves + wave + 1):
        first = tl.load(block_table + block * BLOCK_COLUMNS + FIRST)
        members = tl.load(block_table + block * BLOCK_COLUMNS + MEMBERS)
        own = table + first * ROW_COLUMNS
        trunk = tl.load(own + TRUNK)
        pages = tl.load(own + PAGES)
        live = member < members
        end = _slots_seen(own + member * ROW_COLUMNS, live, MASK)
        if MASK == "IMAGE_FULL":
            window_end = tl.load(own + member * ROW_COLUMNS + LENGTH, live, 0)
        else:
            window_end = tl.where(MASK == "CAUSAL", end, trunk)
        start = tl.where(window > 0, tl.maximum(window_end - window, 0), 0)
        longest = tl.max(end, 0)
        earliest = tl.min(tl.where(live, start, longest), 0)  # the pages before it may have been given back

        # This partition's tiles: from `low` to `middle` all members share, and up to `high` each has its own.
        high = _tiles_before((longest + KEYS - 1) // KEYS, RUN, PARTITIONS)
        low = tl.minimum(_tiles_before(earliest // KEYS, RUN, PARTITIONS), high)
        middle = high
        if MASK != "BLOCK_FULL":
            shared = tl.minimum(tl.maximum(_tiles_before(trunk // KEYS, RUN, PARTITIONS), low), high)
            middle = tl.where(tl.load(block_table + block * BLOCK_COLUMNS + BRANCHES) != 0, shared, high)

        if high > 0:
            inside = live[:, None] & (column < SIZE)
            lane = (first + member).to(tl.int64) * (KV_HEADS * QUERIES) + head
            query = tl.load(queries + lane[:, None] * SIZE + column, inside, 0)
            peak = tl.full((LANES,), _LOWEST, tl.float32)
            total = tl.full((LANES,), 0, tl.float32)
            weighted = tl.full((LANES, BLOCK), 0, tl.float32)
            length, path = tl.load(own + LENGTH), tl.load(own + PATH)
            # One loop for both kinds of tile, so that both are summed by the same instructions.
            for visit in range(middle - low + (high - middle) * members):
                is_shared = visit < middle - low
                turn = tl.maximum(visit - (middle - low), 0)
                owner = turn % members
                index = tl.where(is_shared, low + visit, middle + turn // members)
                tile = (index // RUN * PARTITIONS + partition) * RUN + index % RUN
                position = tile * KEYS + tl.arange(0, KEYS)

                exists = (position >= earliest) & (position < tl.where(is_shared, longest, length))
                on_path = (position >= trunk) & ~is_shared
                item = tl.where(on_path, path + (position - trunk) * groups, pages + position // _PAGE * groups)
                entry = tl.load(lists + item + group, exists, 0)
                slot = tl.where(on_path, entry, entry * _PAGE + position % _PAGE)
                place = slot.to(tl.int64)[:, None] * STRIDE + column
                written = exists[:, None] & (column < SIZE)  # the rest of the cache may hold anything
                key = tl.load(keys + place, written, 0)
                value = tl.load(values + place, written, 0)
                # Triton shares the stages out among loads that depend on each other in one turn of the loop. These two
                # are made a turn early, which leaves enough stages to load the next keys while these are multiplied.
                following = own + tl.maximum(visit + 1 - (middle - low), 0) % members * ROW_COLUMNS
                length, path = tl.load(following + LENGTH), tl.load(following + PATH)

                scores = tl.dot(query, tl.trans(key), input_precision="ieee") * scale
                if CAP != 0:
                    scores = CAP * tanh(scores / CAP)
                reach = tl.where(is_shared | (member == owner), end, 0)
                seen = (position[None, :] >= start[:, None]) & (position[None, :] < reach[:, None])
                if hidden is not None:
                    bit = (position // INDEXED)[None, :]
                    words = hidden + (first + member).to(tl.int64)[:, None] * WORDS + bit // 32
                    seen &= (tl.load(words, seen & (bit < 32 * WORDS), 0) >> bit % 32) & 1 == 0
                scores = tl.where(seen, scores, float("-inf"))
                higher = tl.maximum(peak, tl.max(scores, 1))
                fading = tl.exp(peak - higher)
                weights = tl.exp(scores - higher[:, None])
                peak = higher
                total = total * fading + tl.sum(weights, 1)
                weighted = tl.dot(weights.to(value.dtype), value, weighted * fading[:, None], input_precision="ieee")

            part = (lane - first_row.to(tl.int64) * (KV_HEADS * QUERIES)) * PARTITIONS + partition
            tl.store(peaks + part, peak, live)
            tl.store(totals + part, total, live)
            tl.store(sums + part[:, None] * SIZE + column, weighted, inside)
        block += tl.num_programs(2)


@triton.jit(do_not_specialize=["first_row", "rows"])
def _join(
    sums: tl.tensor,
    peaks: tl.tensor,
    totals: tl.tensor,
    sinks: tl.tensor,
    result: tl.tensor,
    table: tl.tensor,
    first_row: tl.tensor,
    rows: tl.tensor,
    MASK: tl.constexpr,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    RUN_KEYS: tl.constexpr,
    PARTITIONS: tl.constexpr,
    LANES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    lane = (tl.program_id(0).to(tl.int64) * LANES + tl.arange(0, LANES))[:, None]
    column = tl.arange(0, BLOCK)[None, :]
    live = lane < rows * HEADS
    row = first_row + lane // HEADS
    end = _slots_seen(table + row * ROW_COLUMNS, live, MASK)
    peak = tl.full((LANES, 1), _LOWEST, tl.float32)
    total = tl.full((LANES, 1), 0, tl.float32)
    weighted = tl.full((LANES, BLOCK), 0, tl.float32)
    if sinks is not None:
        peak = tl.load(sinks + lane % HEADS)
        total += 1
    for partition in tl.static_range(PARTITIONS):
        part = lane * PARTITIONS + partition
        used = partition * RUN_KEYS < end
        own_peak = tl.load(peaks + part, used, _LOWEST)
        higher = tl.maximum(peak, own_peak)
        fading = tl.exp(peak - higher)
        share = tl.exp(own_peak - higher)
        peak = higher
        total = total * fading + tl.load(totals + part, used, 0) * share
        weighted = weighted * fading + tl.load(sums + part * SIZE + column, used & (column < SIZE), 0) * share
    output = weighted / tl.where(total == 0, 1.0, total)
    place = (row * HEADS + lane % HEADS) * SIZE + column
    tl.store(result + place, output.to(result.dtype.element_ty), live & (column < SIZE))


def attend(
    tiles: Tiles, queries: torch.Tensor, attention: Attention, tables: Tables, hidden: torch.Tensor | None = None
) -> torch.Tensor:
    entry, (cache, table, *groups) = attention.cache, tables.paged(attention.cache)
    heads, size, mask = attention.heads, entry.size, attention.mask.name
    sharing, block = heads // entry.heads, padded(size, 16)
    repeats = 1
    if not entry.has_values:  # all the heads share a latent, and their sums would not fit one program's registers
        repeats = next(count for count in range(blocks(sharing, _LATENT_HEADS), sharing + 1) if sharing % count == 0)
        sharing //= repeats
    narrowing = max(block // _USUAL_HEAD, 1 if hidden is None else 2)  # a wider head, or a mask, leaves fewer registers
    lanes, keys = padded(sharing, max(tiles.lanes // narrowing, 16)), max(tiles.keys // narrowing, 16)
    joined = max(tiles.elements // 2 // block, 1)
    block_table, waves = tables.blocks(lanes // sharing)

    result = torch.empty_like(queries)
    # The partitions' sums are large, so a long pass goes in waves that take turns with one buffer.
    sums = queries.new_empty(min(len(queries), WAVE) * heads, tiles.partitions, size, dtype=torch.float32)
    parts = sums, sums.new_empty(sums.shape[:2]), sums.new_empty(sums.shape[:2])
    for wave, first_row in enumerate(range(0, len(queries), WAVE)):
        rows = min(len(queries) - first_row, WAVE)
        launch(
            _attend,
            (tiles.partitions, entry.heads * repeats, min(rows, tiles.programs)),
            *(queries, cache, *parts, table, tables.lists, block_table, waves, hidden, wave, first_row),
            *(cache.shape[1], *groups, attention.window, float(attention.scale or size**-0.5)),
            *(attention.block, 0 if hidden is None else hidden.shape[1], float(attention.cap)),
            *(mask, entry.heads * repeats, sharing, repeats, entry.vectors - entry.heads, size, cache.stride(1)),
            *(lanes, keys, tiles.run // keys, tiles.partitions, block),
            num_stages=tiles.key_stages,
            num_warps=tiles.crowded_warps if block > 4 * _USUAL_HEAD or hidden is not None else 4,
            **tiles.options,
        )
        launch(
            _join,
            (blocks(rows * heads, joined),),
            *(*parts, attention.sinks, result, table, first_row, rows),
            *(mask, heads, size, tiles.run, tiles.partitions, joined, block),
        )
    return result
