"""Matrix products: of all rows with one matrix, or of each expert's rows with its own.

An output is one sum in float32 over tiles of inputs, in their order. The inputs are never split between programs.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from draftwire.engine.backends.triton.kernels.elementwise import activate
from draftwire.engine.backends.triton.kernels.weights import Arrays, Packed, expand
from draftwire.engine.backends.triton.launching import blocks, launch
from draftwire.engine.backends.triton.tiles import Tiles
from draftwire.engine.models.layers.ops import SILU

_ARRAYS = tl.constexpr(len(Arrays._fields))
_WIDE = 8192  # outputs


class Assignment(NamedTuple):
    """A pair is a row and one of its experts, numbered row * chosen + rank."""

    busy: torch.Tensor  # the experts that have any pairs, among entries of -1
    counts: torch.Tensor  # [experts]
    pairs: torch.Tensor  # [experts, rows]


@triton.jit
def _array(like: tl.tensor, address: tl.tensor) -> tl.tensor:
    return tl.multiple_of(tl.load(address).to(like.dtype), 16)


@triton.jit(do_not_specialize=["rows"])
def _product(
    x: tl.tensor,
    result: tl.tensor,
    residual: tl.tensor,
    rows: tl.tensor,
    weights: tl.tensor,
    high_bits: tl.tensor,
    scales: tl.tensor,
    multipliers: tl.tensor,
    offsets: tl.tensor,
    minimums: tl.tensor,
    bias: tl.tensor,
    addresses: tl.tensor,  # [experts, arrays]. With it, the arrays above give only their types.
    busy: tl.tensor,
    counts: tl.tensor,
    pairs: tl.tensor,
    SHARING: tl.constexpr,  # how many pairs read each row of x
    OUTPUTS: tl.constexpr,  # both halves of a gated matrix count
    ACTIVATION: tl.constexpr,
    ALPHA: tl.constexpr,
    LIMIT: tl.constexpr,
    INPUTS: tl.constexpr,
    LOW: tl.constexpr,
    HIGH: tl.constexpr,
    VALUES: tl.constexpr,
    ZERO: tl.constexpr,
    SPAN: tl.constexpr,
    GROUP: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    count = rows
    if addresses is not None:
        listed = tl.load(busy + tl.program_id(2))
        expert = tl.maximum(listed, 0)
        own = addresses + expert * _ARRAYS
        count = tl.where((listed >= 0) & (tl.load(own) != 0), tl.load(counts + expert), 0)
        pairs += expert * rows
        weights = _array(weights, own)
        if high_bits is not None:
            high_bits = _array(high_bits, own + 1)
        if scales is not None:
            scales = _array(scales, own + 2)
        if multipliers is not None:
            multipliers = _array(multipliers, own + 3)
        if offsets is not None:
            offsets = _array(offsets, own + 4)
        if minimums is not None:
            minimums = _array(minimums, own + 5)
        if bias is not None:
            bias = _array(bias, own + 6)

    output = tl.minimum(tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS), OUTPUTS - 1).to(tl.int64)
    first = tl.program_id(0) * ROWS
    while first < count:
        row = first + tl.arange(0, ROWS)
        live = row < count
        if addresses is not None:
            row = tl.load(pairs + row, live, 0)
        source = x + (row // SHARING).to(tl.int64)[:, None] * INPUTS
        total = tl.full((ROWS, COLUMNS), 0, tl.float32)
        for start in range(0, INPUTS, DEPTH):
            inputs = start + tl.arange(0, DEPTH)[None, :]
            left = tl.load(source + inputs, live[:, None] & (inputs < INPUTS), 0)
            if scales is None:
                right = tl.load(weights + output[:, None] * INPUTS + inputs, inputs < INPUTS, 0)
            else:
                right = expand(
                    weights, high_bits, scales, multipliers, offsets, minimums, output, start,
                    INPUTS, LOW, HIGH, VALUES, ZERO, SPAN, GROUP, DEPTH,
                ).to(left.dtype)  # fmt: skip
            total = tl.dot(left, tl.trans(right), total, input_precision="ieee")
        if bias is not None:
            total += tl.load(bias + output)[None, :]
        if ACTIVATION is None:
            _finish(total, result, residual, row, live, OUTPUTS)
        else:
            gate, up = tl.split(tl.reshape(total, (ROWS, COLUMNS // 2, 2)))
            _finish(activate(gate, up, ACTIVATION, ALPHA, LIMIT), result, residual, row, live, OUTPUTS // 2)
        first += tl.num_programs(0) * ROWS


@triton.jit
def _finish(
    values: tl.tensor, result: tl.tensor, residual: tl.tensor, row: tl.tensor, live: tl.tensor, WIDTH: tl.constexpr
) -> None:
    column = tl.program_id(1) * values.shape[1] + tl.arange(0, values.shape[1])[None, :]
    place = row.to(tl.int64)[:, None] * WIDTH + column
    inside = live[:, None] & (column < WIDTH)
    if residual is not None:
        values += tl.load(residual + place, inside, 0).to(tl.float32)
    tl.store(result + place, values.to(result.dtype.element_ty), inside)


def multiply(
    tiles: Tiles,
    x: torch.Tensor,
    matrix: Packed,
    result: torch.Tensor,
    residual: torch.Tensor | None = None,
    experts: tuple[torch.Tensor, Assignment] | None = None,
) -> None:
    """With the addresses of `experts` that are all like `matrix`, the result has a row for each pair.

    An expert whose address is 0 is left out.
    """
    outputs, activation = len(matrix.arrays.weights), matrix.activation or SILU
    is_wide = outputs >= _WIDE
    columns = tiles.columns * (2 if is_wide else 1)
    # Neighbouring programs read the same weights, so that all but the first find them in the cache.
    grid: tuple[int, ...] = blocks(len(x), tiles.rows), blocks(outputs, columns)
    rows, tables = len(x), [None, None, None, None]
    if experts:
        addresses, assignment = experts
        grid = 1, grid[1], len(assignment.busy)
        rows, tables = assignment.pairs.shape[1], [addresses, *assignment]  # type: ignore[list-item]
    launch(
        _product,
        grid,
        x if matrix.order is None else x.index_select(1, matrix.order),
        result,
        residual,
        rows,
        *matrix.arrays,
        *tables,
        SHARING=len(result) // len(x),
        OUTPUTS=outputs,
        ACTIVATION=activation.kind if matrix.activation else None,
        ALPHA=float(activation.alpha),
        LIMIT=float(activation.limit),
        **matrix.format(),
        ROWS=tiles.rows,
        COLUMNS=columns,
        DEPTH=tiles.depth,
        num_stages=max(tiles.stages - is_wide, 2),
        num_warps=8 if matrix.form and is_wide else 4,
        **tiles.limits,
    )
