"""A causal convolution of each column by itself."""

import torch
import triton
import triton.language as tl

from draftwire.engine.backends.triton.columns import CHAIN_END, FIRST_ROW, NODES, PARENTS, RECENT, RECURRENCE_COLUMNS
from draftwire.engine.backends.triton.kernels.recurrence import inputs_of, keep_recent, parent_of
from draftwire.engine.backends.triton.launching import blocks, launch
from draftwire.engine.backends.triton.tables import Tables
from draftwire.engine.backends.triton.tiles import Tiles
from draftwire.engine.models.layers.ops import Convolution

_TURNS = 16  # programs that share a sequence's rows


@triton.jit(do_not_specialize=["first_column"])
def _convolve(
    x: tl.tensor,
    result: tl.tensor,
    table: tl.tensor,
    lists: tl.tensor,
    sequences: tl.tensor,
    weights: tl.tensor,
    first_column: tl.tensor,
    COLUMNS: tl.constexpr,
    INPUTS: tl.constexpr,
    TAPS: tl.constexpr,
    DILATION: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    column = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = column < INPUTS
    sequence = tl.program_id(1)
    while sequence < tl.load(sequences):
        own = table + sequence * RECURRENCE_COLUMNS
        recent, chain_end = tl.load(own + RECENT), tl.load(own + CHAIN_END)
        parents = lists + tl.load(own + PARENTS)
        for row in range(recent + tl.program_id(2), chain_end + tl.load(own + NODES), tl.num_programs(2)):
            total = tl.full((BLOCK,), 0, tl.float32)
            ancestor = row
            for back in tl.static_range(TAPS):
                inputs = tl.load(inputs_of(x, own, ancestor, first_column, COLUMNS, INPUTS) + column, inside, 0)
                total += inputs * tl.load(weights + (TAPS - 1 - back) * INPUTS + column, inside, 0)
                for _ in tl.static_range(DILATION):
                    ancestor = parent_of(ancestor, parents, chain_end)
            tl.store(result + (tl.load(own + FIRST_ROW) + row - recent) * INPUTS + column, total, inside)
        sequence += tl.num_programs(1)


def convolve(tiles: Tiles, x: torch.Tensor, convolution: Convolution, tables: Tables) -> torch.Tensor:
    entry, plan = convolution.cache, tables.cache.plan.states
    result = torch.zeros_like(x)  # the rows of padding stay so
    launch(
        _convolve,
        (blocks(entry.inputs, tiles.elements), min(len(x), tiles.programs), min(len(x), _TURNS)),
        *(x, result, tables.recurrences, tables.lists, tables.sequences, convolution.weights),
        *(plan.places[entry.name].first_column, plan.columns, entry.inputs),
        *(len(convolution.weights), convolution.dilation, tiles.elements),
    )
    keep_recent(tiles, x, entry, tables)
    return result
