"""What the kernels of a recurrent entry share. `own` is a sequence's line of the recurrences' table.

Rows are numbered as in `Recurrence`. A kernel takes the steps from HISTORY up to CHAIN_END + VISITS, in order.
"""

import torch
import triton
import triton.language as tl

from draftwire.engine.backends.triton.columns import (
    AFTER,
    BEFORE,
    CHAIN_END,
    FIRST_ROW,
    NODES,
    RECENT,
    RECURRENCE_COLUMNS,
    STORED,
    STORED_AT,
)
from draftwire.engine.backends.triton.launching import blocks, launch
from draftwire.engine.backends.triton.tables import Tables
from draftwire.engine.backends.triton.tiles import Tiles
from draftwire.engine.models.layers.cache.spec import Recurrent


@triton.jit
def floats_at(address: tl.tensor) -> tl.tensor:
    return tl.load(address).to(tl.pointer_type(tl.float32))


@triton.jit
def inputs_of(
    x: tl.tensor, own: tl.tensor, row: tl.tensor, first_column: tl.tensor, COLUMNS: tl.constexpr, INPUTS: tl.constexpr
) -> tl.tensor:
    """Where a row's inputs start: among the recent ones of the sequence's state, or in this pass."""
    recent = tl.load(own + RECENT)
    earlier = floats_at(own + BEFORE + 1) + row * COLUMNS + first_column
    fresh = x + (tl.load(own + FIRST_ROW) + row - recent) * INPUTS
    return tl.where(row < recent, earlier.to(tl.int64), fresh.to(tl.int64)).to(tl.pointer_type(tl.float32))


@triton.jit
def parent_of(row: tl.tensor, parents: tl.tensor, chain_end: tl.tensor) -> tl.tensor:
    is_node = row >= chain_end
    return tl.where(is_node, chain_end + tl.load(parents + row - chain_end, is_node, 0), row - 1)


@triton.jit
def _copy_rows(
    x: tl.tensor,
    own: tl.tensor,
    result: tl.tensor,  # where row 0 would go
    first: tl.tensor,
    end: tl.tensor,
    first_column: tl.tensor,
    column: tl.tensor,
    COLUMNS: tl.constexpr,
    INPUTS: tl.constexpr,
) -> None:
    for row in range(first, end):
        inputs = tl.load(inputs_of(x, own, row, first_column, COLUMNS, INPUTS) + column, column < INPUTS)
        tl.store(result + row * COLUMNS + first_column + column, inputs, column < INPUTS)


@triton.jit(do_not_specialize=["first_column", "history"])
def _keep_recent(
    x: tl.tensor,
    table: tl.tensor,
    sequences: tl.tensor,
    first_column: tl.tensor,
    history: tl.tensor,  # the entry's own
    HISTORY: tl.constexpr,
    COLUMNS: tl.constexpr,
    INPUTS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    column = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    sequence = tl.program_id(1)
    while sequence < tl.load(sequences):
        own = table + sequence * RECURRENCE_COLUMNS
        chain_end = tl.load(own + CHAIN_END)
        after = floats_at(own + AFTER + 1) + (HISTORY - chain_end) * COLUMNS
        end = chain_end + tl.load(own + NODES)
        _copy_rows(x, own, after, chain_end - history, end, first_column, column, COLUMNS, INPUTS)
        stored_at = tl.load(own + STORED_AT)
        if stored_at > 0:
            stored = floats_at(own + STORED + 1) + (HISTORY - stored_at) * COLUMNS
            _copy_rows(x, own, stored, stored_at - history, stored_at, first_column, column, COLUMNS, INPUTS)
        sequence += tl.num_programs(1)


def keep_recent(tiles: Tiles, x: torch.Tensor, entry: Recurrent, tables: Tables) -> None:
    """Keeps the inputs that later passes need. Every operation on a recurrent entry must call this."""
    plan = tables.cache.plan.states
    launch(
        _keep_recent,
        (blocks(entry.inputs, tiles.elements), min(len(x), tiles.programs)),
        *(x, tables.recurrences, tables.sequences, plan.places[entry.name].first_column, entry.history),
        *(plan.history, plan.columns, entry.inputs, tiles.elements),
    )
