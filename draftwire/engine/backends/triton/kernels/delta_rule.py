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
from draftwire.engine.backends.triton.kernels.recurrence import floats_at, inputs_of, keep_recent, parent_of
from draftwire.engine.backends.triton.launching import blocks, launch, padded
from draftwire.engine.backends.triton.tables import Tables
from draftwire.engine.backends.triton.tiles import Tiles
from draftwire.engine.models.layers.ops import DeltaRule


@triton.jit
def _unit(vector: tl.tensor) -> tl.tensor:
    return vector * tl.rsqrt(tl.sum(vector * vector, 0) + 1e-6)


@triton.jit(do_not_specialize=["first_item", "first_column"])
def _step_through(
    x: tl.tensor,
    result: tl.tensor,
    table: tl.tensor,
    lists: tl.tensor,
    sequences: tl.tensor,
    convolution: tl.tensor,
    rates: tl.tensor,
    offsets: tl.tensor,
    bias: tl.tensor,  # Mamba's, as are the skips; or None
    skips: tl.tensor,
    first_item: tl.tensor,
    first_column: tl.tensor,
    HISTORY: tl.constexpr,
    COLUMNS: tl.constexpr,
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
    INPUTS: tl.constexpr = CHANNELS + (2 * HEADS if skips is None else HEADS)
    head = tl.program_id(1)
    down = tl.arange(0, KEYS)
    across = tl.program_id(0) * VALUES + tl.arange(0, VALUES)
    is_key = down < KEY_SIZE
    is_value = across < VALUE_SIZE
    in_state = is_key[:, None] & is_value[None, :]
    place = first_item + (head * KEY_SIZE + down[:, None]) * STRIDE + across[None, :]
    queries = head // (HEADS // KEY_HEADS) * KEY_SIZE + down
    keys = KEY_HEADS * KEY_SIZE + queries
    values = 2 * KEY_HEADS * KEY_SIZE + head * VALUE_SIZE + across

    sequence = tl.program_id(2)
    while sequence < tl.load(sequences):
        own = table + sequence * RECURRENCE_COLUMNS
        chain_end = tl.load(own + CHAIN_END).to(tl.int32)
        parents = lists + tl.load(own + PARENTS)
        visits = parents + tl.load(own + NODES)
        state = tl.load(floats_at(own + BEFORE) + place, in_state, 0)
        after_chain = state
        for step in range(HISTORY, chain_end + tl.load(own + VISITS).to(tl.int32)):
            is_node = step >= chain_end
            row = tl.where(is_node, chain_end + tl.load(visits + step - chain_end, is_node, 0), step)
            state = tl.where(is_node & (parent_of(row, parents, chain_end) < chain_end), after_chain, state)

            query = tl.full((KEYS,), 0, tl.float32)
            key = tl.full((KEYS,), 0, tl.float32)
            value = tl.full((VALUES,), 0, tl.float32)
            ancestor = row
            for back in tl.static_range(TAPS):
                source = inputs_of(x, own, ancestor, first_column, COLUMNS, INPUTS)
                tap = convolution + (TAPS - 1 - back) * CHANNELS
                query += tl.load(source + queries, is_key, 0) * tl.load(tap + queries, is_key, 0)
                key += tl.load(source + keys, is_key, 0) * tl.load(tap + keys, is_key, 0)
                value += tl.load(source + values, is_value, 0) * tl.load(tap + values, is_value, 0)
                ancestor = parent_of(ancestor, parents, chain_end)
            if bias is not None:
                query += tl.load(bias + queries, is_key, 0)
                key += tl.load(bias + keys, is_key, 0)
                value += tl.load(bias + values, is_value, 0)
            query *= sigmoid(query)
            key *= sigmoid(key)
            value *= sigmoid(value)

            gates = inputs_of(x, own, row, first_column, COLUMNS, INPUTS) + head
            decay = tl.load(gates + INPUTS - HEADS) + tl.load(offsets + head)
            length = tl.where(decay > 20, decay, tl.log(1 + tl.exp(decay)))
            state *= tl.exp(-tl.load(rates + head) * length)
            if skips is None:
                query = _unit(query) * KEY_SIZE**-0.5
                key = _unit(key)
                change = sigmoid(tl.load(gates + CHANNELS)) * (value - tl.sum(key[:, None] * state, 0))
            else:
                change = length * value
            state += key[:, None] * change[None, :]
            mixed = tl.sum(query[:, None] * state, 0)
            if skips is not None:
                mixed += tl.load(skips + head) * value

            fresh = row - tl.load(own + RECENT)
            output = result + ((tl.load(own + FIRST_ROW) + fresh) * HEADS + head) * VALUE_SIZE + across
            tl.store(output, mixed, is_value & (fresh >= 0))
            after_chain = tl.where(is_node, after_chain, state)
            if step + 1 == tl.load(own + STORED_AT):
                tl.store(floats_at(own + STORED) + place, state, in_state)
        tl.store(floats_at(own + AFTER) + place, after_chain, in_state)
        sequence += tl.num_programs(2)


def delta_rule(tiles: Tiles, x: torch.Tensor, rule: DeltaRule, tables: Tables) -> torch.Tensor:
    shape, plan = rule.shape, tables.cache.plan.states
    result = x.new_zeros(len(x), shape.value_heads * shape.value_size)  # no step writes a row of padding
    values = min(padded(shape.value_size), tiles.state_columns)
    launch(
        _step_through,
        (blocks(shape.value_size, values), shape.value_heads, min(len(x), tiles.programs)),
        *(x, result, tables.recurrences, tables.lists, tables.sequences),
        *(rule.convolution, rule.rates, rule.offsets, *(rule.mamba or (None, None))),
        *(*plan.places[rule.cache.name], plan.history, plan.columns),
        *(shape.key_heads, shape.value_heads, shape.key_size, shape.value_size, rule.cache.state[-1]),
        *(shape.taps, padded(shape.key_size), values),
        num_stages=1,
        num_warps=8,
    )
    keep_recent(tiles, x, rule.cache, tables)
    return result
