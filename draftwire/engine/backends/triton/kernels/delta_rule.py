"""Linear attention. Every row is the same step from its parent's state, in a prompt, a chain or a tree."""

import torch
import triton
import triton.language as tl

from draftwire.engine.backends.triton.columns import (
    AFTER,
    BEFORE,
    CHAIN_END,
    FIRST_ROW,
    NODES,
    PARENTS,
    RECENT,
    RECURRENCE_COLUMNS,
    STORED,
    STORED_AT,
    VISITS,
)
from draftwire.engine.backends.triton.kernels.elementwise import sigmoid
from draftwire.engine.backends.triton.launching import blocks, launch, padded
from draftwire.engine.backends.triton.tables import Tables
from draftwire.engine.backends.triton.tiles import Tiles
from draftwire.engine.models.layers.ops import DeltaRule


@triton.jit
def _floats(address: tl.tensor) -> tl.tensor:
    return tl.load(address).to(tl.pointer_type(tl.float32))


@triton.jit
def _inputs(
    x: tl.tensor, own: tl.tensor, row: tl.tensor, layer: tl.tensor, LAYERS: tl.constexpr, INPUTS: tl.constexpr
) -> tl.tensor:
    """Where a row's inputs start: among the recent ones of the sequence's state, or in this pass."""
    recent = tl.load(own + RECENT)
    earlier = _floats(own + BEFORE + 1) + (row * LAYERS + layer) * INPUTS
    fresh = x + (tl.load(own + FIRST_ROW) + row - recent) * INPUTS
    return tl.where(row < recent, earlier.to(tl.int64), fresh.to(tl.int64)).to(tl.pointer_type(tl.float32))


@triton.jit
def _parent(row: tl.tensor, parents: tl.tensor, chain_end: tl.tensor) -> tl.tensor:
    is_node = row >= chain_end
    return tl.where(is_node, chain_end + tl.load(parents + row - chain_end, is_node, 0), row - 1)


@triton.jit
def _unit(vector: tl.tensor) -> tl.tensor:
    return vector * tl.rsqrt(tl.sum(vector * vector, 0) + 1e-6)


@triton.jit(do_not_specialize=["layer"])
def _step_through(
    x: tl.tensor,
    result: tl.tensor,
    table: tl.tensor,
    lists: tl.tensor,
    sequences: tl.tensor,
    convolution: tl.tensor,
    rates: tl.tensor,
    offsets: tl.tensor,
    layer: tl.tensor,
    LAYERS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    STRIDE: tl.constexpr,  # of a state's rows
    TAPS: tl.constexpr,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
) -> None:
    CHANNELS: tl.constexpr = 2 * KEY_HEADS * KEY_SIZE + HEADS * VALUE_SIZE
    INPUTS: tl.constexpr = CHANNELS + 2 * HEADS
    head = tl.program_id(1)
    down = tl.arange(0, KEYS)
    across = tl.program_id(0) * VALUES + tl.arange(0, VALUES)
    is_key = down < KEY_SIZE
    is_value = across < VALUE_SIZE
    in_state = is_key[:, None] & is_value[None, :]
    place = ((layer * HEADS + head) * KEY_SIZE + down[:, None]) * STRIDE + across[None, :]
    queries = head // (HEADS // KEY_HEADS) * KEY_SIZE + down
    keys = KEY_HEADS * KEY_SIZE + queries
    values = 2 * KEY_HEADS * KEY_SIZE + head * VALUE_SIZE + across

    sequence = tl.program_id(2)
    while sequence < tl.load(sequences):
        own = table + sequence * RECURRENCE_COLUMNS
        chain_end = tl.load(own + CHAIN_END).to(tl.int32)
        parents = lists + tl.load(own + PARENTS)
        visits = parents + tl.load(own + NODES)
        state = tl.load(_floats(own + BEFORE) + place, in_state, 0)
        after_chain = state
        for step in range(TAPS - 1, chain_end + tl.load(own + VISITS).to(tl.int32)):
            is_node = step >= chain_end
            row = tl.where(is_node, chain_end + tl.load(visits + step - chain_end, is_node, 0), step)
            state = tl.where(is_node & (_parent(row, parents, chain_end) < chain_end), after_chain, state)

            query = tl.full((KEYS,), 0, tl.float32)
            key = tl.full((KEYS,), 0, tl.float32)
            value = tl.full((VALUES,), 0, tl.float32)
            ancestor = row
            for back in tl.static_range(TAPS):
                source = _inputs(x, own, ancestor, layer, LAYERS, INPUTS)
                tap = convolution + (TAPS - 1 - back) * CHANNELS
                query += tl.load(source + queries, is_key, 0) * tl.load(tap + queries, is_key, 0)
                key += tl.load(source + keys, is_key, 0) * tl.load(tap + keys, is_key, 0)
                value += tl.load(source + values, is_value, 0) * tl.load(tap + values, is_value, 0)
                ancestor = _parent(ancestor, parents, chain_end)
            query = _unit(query * sigmoid(query)) * KEY_SIZE**-0.5
            key = _unit(key * sigmoid(key))
            value *= sigmoid(value)

            gates = _inputs(x, own, row, layer, LAYERS, INPUTS) + CHANNELS + head
            decay = tl.load(gates + HEADS) + tl.load(offsets + head)
            state *= tl.exp(-tl.load(rates + head) * tl.where(decay > 20, decay, tl.log(1 + tl.exp(decay))))
            change = sigmoid(tl.load(gates)) * (value - tl.sum(key[:, None] * state, 0))
            state += key[:, None] * change[None, :]

            fresh = row - tl.load(own + RECENT)
            output = result + ((tl.load(own + FIRST_ROW) + fresh) * HEADS + head) * VALUE_SIZE + across
            tl.store(output, tl.sum(query[:, None] * state, 0), is_value & (fresh >= 0))
            after_chain = tl.where(is_node, after_chain, state)
            if step + 1 == tl.load(own + STORED_AT):
                tl.store(_floats(own + STORED) + place, state, in_state)
        tl.store(_floats(own + AFTER) + place, after_chain, in_state)
        sequence += tl.num_programs(2)


@triton.jit
def _copy_rows(
    x: tl.tensor,
    own: tl.tensor,
    recent: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    layer: tl.tensor,
    column: tl.tensor,
    LAYERS: tl.constexpr,
    INPUTS: tl.constexpr,
) -> None:
    for row in range(first, end):
        inputs = tl.load(_inputs(x, own, row, layer, LAYERS, INPUTS) + column, column < INPUTS)
        tl.store(recent + ((row - first) * LAYERS + layer) * INPUTS + column, inputs, column < INPUTS)


@triton.jit(do_not_specialize=["layer"])
def _keep_recent(
    x: tl.tensor,
    table: tl.tensor,
    sequences: tl.tensor,
    layer: tl.tensor,
    LAYERS: tl.constexpr,
    INPUTS: tl.constexpr,
    HISTORY: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    column = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    sequence = tl.program_id(1)
    while sequence < tl.load(sequences):
        own = table + sequence * RECURRENCE_COLUMNS
        chain_end = tl.load(own + CHAIN_END)
        end = chain_end + tl.load(own + NODES)
        _copy_rows(x, own, _floats(own + AFTER + 1), chain_end - HISTORY, end, layer, column, LAYERS, INPUTS)
        stored_at = tl.load(own + STORED_AT)
        if stored_at > 0:
            _copy_rows(x, own, _floats(own + STORED + 1), stored_at - HISTORY, stored_at, layer, column, LAYERS, INPUTS)
        sequence += tl.num_programs(1)


def delta_rule(tiles: Tiles, x: torch.Tensor, rule: DeltaRule, tables: Tables) -> torch.Tensor:
    shape, programs = rule.shape, min(len(x), tiles.programs)
    result = x.new_zeros(len(x), shape.value_heads * shape.value_size)  # no step writes a row of padding
    values = min(padded(shape.value_size), tiles.state_columns)
    launch(
        _step_through,
        (blocks(shape.value_size, values), shape.value_heads, programs),
        *(x, result, tables.recurrences, tables.lists, tables.sequences),
        *(rule.convolution, rule.rates, rule.offsets, rule.layer),
        *(shape.layers, shape.key_heads, shape.value_heads, shape.key_size, shape.value_size, shape.matrices[-1]),
        *(shape.taps, padded(shape.key_size), values),
        num_stages=1,
        num_warps=8,
    )
    launch(
        _keep_recent,
        (blocks(shape.inputs, tiles.elements), programs),
        *(x, tables.recurrences, tables.sequences, rule.layer),
        *(shape.layers, shape.inputs, shape.taps - 1, tiles.elements),
    )
    return result
