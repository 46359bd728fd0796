"""Matrix products: of all rows with one matrix, or of each expert's rows with its own.

An output is a sum in float32, to which the tensor cores add a few inputs at a time, in their order. So the tile may
follow the number of rows, as long as every tile gets the same instruction. The weights are the left operand. On sm_90
only that one can stay in registers, and it is its height, not the number of rows, that picks the instruction.

A quantized matrix with few outputs would keep too few programs busy expanding it. Its sums are split into *parts*,
which depend on the matrix alone. Each starts from zero and they are added in order, whether by one program or several.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from draftwire.engine.backends.triton.kernels.elementwise import activate
from draftwire.engine.backends.triton.kernels.weights import Arrays, Packed, expand
from draftwire.engine.backends.triton.launching import blocks, launch, padded
from draftwire.engine.backends.triton.tiles import LEAST_DEPTH, Tile, Tiles, tile_for
from draftwire.engine.models.layers.ops import SILU

_ARRAYS = tl.constexpr(len(Arrays._fields))
_FINISHED_AT_ONCE = tl.constexpr(128 * 128)  # a larger tile and its residual do not fit the registers together
_ADDED = 4, 128  # rows and outputs, for a program that adds up parts


class Assignment(NamedTuple):
    """A pair is a row and one of its experts, numbered row * chosen + rank."""

    busy: torch.Tensor  # the experts that have any pairs, among entries of -1
    counts: torch.Tensor  # [experts]
    pairs: torch.Tensor  # [experts, rows]


@triton.jit
def _array(like: tl.tensor, address: tl.tensor) -> tl.tensor:
    return tl.multiple_of(tl.load(address).to(like.dtype), 16)


@triton.jit
def _rows(pairs: tl.tensor, first: tl.tensor, count: tl.tensor, ROWS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Some rows of the result, and whether each exists."""
    row = first + tl.arange(0, ROWS)
    live = row < count
    if pairs is not None:
        row = tl.load(pairs + row, live, 0)
    return row, live


@triton.jit(do_not_specialize=["rows"])
def _product(
    x: tl.tensor,
    result: tl.tensor,
    residual: tl.tensor,
    parts: tl.tensor,  # [parts, rows, OUTPUTS], if each has a program of its own, and then `_add_parts` finishes
    rows: tl.tensor,
    weights: tl.tensor,
    high_bits: tl.tensor,
    scales: tl.tensor,
    multipliers: tl.tensor,
    offsets: tl.tensor,
    minimums: tl.tensor,
    bias: tl.tensor,
    iq3_grid: tl.tensor,
    addresses: tl.tensor,  # [experts, arrays]. With it, the arrays above give only their types.
    busy: tl.tensor,
    counts: tl.tensor,
    pairs: tl.tensor,
    SHARING: tl.constexpr,  # how many pairs read each row of x
    ACTIVATION: tl.constexpr,
    ALPHA: tl.constexpr,
    LIMIT: tl.constexpr,
    OUTPUTS: tl.constexpr,  # both halves of a gated matrix count
    INPUTS: tl.constexpr,
    LOW: tl.constexpr,
    HIGH: tl.constexpr,
    VALUES: tl.constexpr,
    ZERO: tl.constexpr,
    SPAN: tl.constexpr,
    GROUP: tl.constexpr,
    HELD: tl.constexpr,
    NARROW: tl.constexpr,
    PART: tl.constexpr,  # inputs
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

    factors = scales if NARROW and VALUES == "nvfp4" else None  # `output_scales`
    SUMMED: tl.constexpr = INPUTS if parts is None else PART
    origin = 0 if parts is None else tl.program_id(2) * PART
    output = tl.program_id(1).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)
    first = tl.program_id(0) * ROWS
    while first < count:
        row, live = _rows(pairs, first, count, ROWS)
        source = x + (row // SHARING).to(tl.int64)[None, :] * INPUTS
        total = tl.full((COLUMNS, ROWS), 0, tl.float32)
        earlier = tl.full((COLUMNS, ROWS), 0, tl.float32)  # the parts that have ended
        for step in range(0, SUMMED, DEPTH):
            inputs = origin + step + tl.arange(0, DEPTH)
            right = tl.load(source + inputs[:, None], live[None, :] & (inputs[:, None] < INPUTS), 0)
            if scales is None:
                inside = (output[:, None] < OUTPUTS) & (inputs[None, :] < INPUTS)
                left = tl.load(weights + output[:, None] * INPUTS + inputs[None, :], inside, 0)
            else:
                left = expand(
                    weights, high_bits, scales, multipliers, offsets, minimums, iq3_grid, output, origin + step,
                    OUTPUTS, INPUTS, LOW, HIGH, VALUES, ZERO, SPAN, GROUP, HELD, NARROW, DEPTH, right.dtype,
                )  # fmt: skip
            total = tl.dot(left, right, total, input_precision="ieee")
            if PART < SUMMED:  # noqa: SIM102 (the compiler settles this one)
                if (step + DEPTH) % PART == 0:
                    earlier += total
                    total = tl.full((COLUMNS, ROWS), 0, tl.float32)
        if PART < SUMMED:
            total += earlier
        if parts is not None:
            _store(tl.trans(total), parts, None, tl.program_id(2) * rows + row, live, OUTPUTS)
        elif ROWS * COLUMNS <= _FINISHED_AT_ONCE:
            _finish(tl.trans(total), result, residual, factors, bias, row, live, ACTIVATION, ALPHA, LIMIT, OUTPUTS)
        else:
            totals = tl.split(tl.permute(tl.reshape(total, (COLUMNS, 2, ROWS // 2)), (2, 0, 1)))
            for half in tl.static_range(2):
                some, exist = _rows(pairs, first + half * (ROWS // 2), count, ROWS // 2)
                _finish(totals[half], result, residual, factors, bias, some, exist, ACTIVATION, ALPHA, LIMIT, OUTPUTS)
        first += tl.num_programs(0) * ROWS


@triton.jit(do_not_specialize=["rows"])
def _add_parts(
    parts: tl.tensor,
    result: tl.tensor,
    residual: tl.tensor,
    factors: tl.tensor,
    bias: tl.tensor,
    rows: tl.tensor,
    ACTIVATION: tl.constexpr,
    ALPHA: tl.constexpr,
    LIMIT: tl.constexpr,
    OUTPUTS: tl.constexpr,
    PARTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    output = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside = (row[:, None] < rows) & (output < OUTPUTS)
    total = tl.full((ROWS, COLUMNS), 0, tl.float32)
    for part in tl.static_range(PARTS):
        total += tl.load(parts + (part * rows + row[:, None]) * OUTPUTS + output, inside, 0)
    _finish(total, result, residual, factors, bias, row, row < rows, ACTIVATION, ALPHA, LIMIT, OUTPUTS)


@triton.jit
def _finish(
    total: tl.tensor,  # [rows, outputs]
    result: tl.tensor,
    residual: tl.tensor,
    factors: tl.tensor,
    bias: tl.tensor,
    row: tl.tensor,
    live: tl.tensor,
    ACTIVATION: tl.constexpr,
    ALPHA: tl.constexpr,
    LIMIT: tl.constexpr,
    OUTPUTS: tl.constexpr,
) -> None:
    output = tl.program_id(1) * total.shape[1] + tl.arange(0, total.shape[1])
    if factors is not None:
        total *= tl.load(factors + output, output < OUTPUTS, 0)[None, :]
    if bias is not None:
        total += tl.load(bias + output, output < OUTPUTS, 0)[None, :]
    if ACTIVATION is None:
        _store(total, result, residual, row, live, OUTPUTS)
    else:
        gate, up = tl.split(tl.reshape(total, (total.shape[0], total.shape[1] // 2, 2)))
        _store(activate(gate, up, ACTIVATION, ALPHA, LIMIT), result, residual, row, live, OUTPUTS // 2)


@triton.jit
def _store(
    values: tl.tensor, result: tl.tensor, residual: tl.tensor, row: tl.tensor, live: tl.tensor, WIDTH: tl.constexpr
) -> None:
    column = tl.program_id(1) * values.shape[1] + tl.arange(0, values.shape[1])[None, :]
    place = row.to(tl.int64)[:, None] * WIDTH + column
    inside = live[:, None] & (column < WIDTH)
    if residual is not None:
        values += tl.load(residual + place, inside, 0).to(tl.float32)
    tl.store(result + place, values.to(result.dtype.element_ty), inside)


def _part_length(tiles: Tiles, matrix: Packed) -> int:
    """In inputs. It must not depend on the rows or on the tile."""
    if not matrix.form:
        return matrix.inputs
    wanted = padded(blocks(tiles.split_outputs, len(matrix.arrays.weights)))
    return blocks(matrix.inputs, wanted * tiles.least_part) * tiles.least_part


def _depth(tile: Tile, matrix: Packed) -> int:
    """Expanding in float32 takes twice the registers."""
    if matrix.form and not matrix.narrow and tile.depth > LEAST_DEPTH:
        return tile.depth // 2
    return tile.depth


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
    ladder = tiles.quantized if matrix.form else tiles.dense
    if experts:
        addresses, assignment = experts
        rows, tables = assignment.pairs.shape[1], [addresses, *assignment]
        tile = tile_for(ladder, blocks(len(result), len(addresses)), outputs * len(assignment.busy))
        part = matrix.inputs  # a row's several experts keep enough programs busy
        grid = 1, blocks(outputs, tile.outputs), len(assignment.busy)
        parts = None
    else:
        rows, tables = len(x), [None] * 4  # type: ignore[list-item]
        tile, part = tile_for(ladder, rows, outputs), _part_length(tiles, matrix)
        spread = blocks(matrix.inputs, part) if tile.spread else 1
        # Neighbouring programs read the same weights, so that all but the first find them in the cache.
        grid = blocks(rows, tile.rows), blocks(outputs, tile.outputs), spread
        parts = x.new_empty(spread, rows, outputs, dtype=torch.float32) if spread > 1 else None
    ending = {
        "ACTIVATION": activation.kind if matrix.activation else None,
        "ALPHA": float(activation.alpha),
        "LIMIT": float(activation.limit),
    }
    launch(
        _product,
        grid,
        x if matrix.order is None else x.index_select(1, matrix.order),
        *(result, residual, parts, rows, *matrix.arrays, matrix.grid, *tables),
        SHARING=len(result) // len(x),
        **ending,
        **matrix.format(),
        NARROW=matrix.narrow,
        PART=part,
        ROWS=tile.rows,
        COLUMNS=tile.outputs,
        DEPTH=_depth(tile, matrix),
        num_stages=tile.stages,
        num_warps=tile.warps,
        **tiles.options,
    )
    if parts is not None:
        height, width = _ADDED
        launch(
            _add_parts,
            (blocks(rows, height), blocks(outputs, width)),
            *(parts, result, residual, matrix.output_scales, matrix.arrays.bias, rows),
            **ending,
            OUTPUTS=outputs,
            PARTS=len(parts),
            ROWS=height,
            COLUMNS=width,
        )
