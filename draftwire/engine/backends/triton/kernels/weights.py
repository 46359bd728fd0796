"""A matrix as the kernels read it, and the expansion of a quantized one in registers."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from draftwire.engine.backends.triton.launching import blocks, launch
from draftwire.engine.backends.triton.tiles import Tiles
from draftwire.engine.models.layers.ops import Activation
from draftwire.engine.weights.quantized import Form

_LOOKED_UP = 16  # rows of an embedding, for each program


class Arrays(NamedTuple):
    """Each has a row for each output. A gated matrix's rows alternate: gate, up, gate, up."""

    weights: torch.Tensor  # floats; or the levels' low bits in int32 words, padded to whole tiles
    high_bits: torch.Tensor | None = None  # of levels of 5 or 6 bits, likewise
    scales: torch.Tensor | None = None  # this and the next three as in `Blocks`
    multipliers: torch.Tensor | None = None
    offsets: torch.Tensor | None = None
    minimums: torch.Tensor | None = None
    bias: torch.Tensor | None = None  # float32


@dataclass(frozen=True, eq=False)
class Packed:
    arrays: Arrays
    inputs: int
    form: Form | None = None
    order: torch.Tensor | None = None  # as in `QuantizedMatrix`
    activation: Activation | None = None

    @property
    def outputs(self) -> int:
        return len(self.arrays.weights) // (2 if self.activation else 1)

    def format(self) -> dict[str, Any]:
        """The constants that `expand` takes."""
        form = self.form or Form(0, 0)
        low, high = bit_planes(form.bits)
        names = {"VALUES": form.values, "ZERO": form.zero, "SPAN": form.span, "GROUP": form.group}
        return {"INPUTS": self.inputs, "LOW": low, "HIGH": high, **names}


def bit_planes(bits: int) -> tuple[int, int]:
    """The widths of a level's low and high parts, each of which divides a word."""
    return (8, 0) if bits > 6 else (4, max(bits - 4, 0))


@triton.jit
def _unpack(
    words: tl.tensor, output: tl.tensor, start: tl.tensor, INPUTS: tl.constexpr, BITS: tl.constexpr, DEPTH: tl.constexpr
) -> tl.tensor:
    IN_A_WORD: tl.constexpr = 32 // BITS
    WORDS: tl.constexpr = DEPTH // IN_A_WORD
    word = (output[:, None] * ((INPUTS + DEPTH - 1) // DEPTH) + start // DEPTH) * WORDS + tl.arange(0, WORDS)[None, :]
    levels = tl.load(words + word)
    # By halves, which keeps a word's levels in the thread that loaded it.
    for halving in tl.static_range(5):
        if 16 >> halving >= BITS:
            levels = tl.interleave(levels, levels >> (16 >> halving))
    return levels & ((1 << BITS) - 1)


@triton.jit
def _factors(
    coarse: tl.tensor,
    fine: tl.tensor,
    output: tl.tensor,
    start: tl.tensor,
    INPUTS: tl.constexpr,
    SPAN: tl.constexpr,
    GROUP: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tl.tensor:
    """[outputs, groups, 1]."""
    GROUPS: tl.constexpr = (INPUTS + GROUP - 1) // GROUP
    group = tl.minimum(start // GROUP + tl.arange(0, DEPTH // GROUP), GROUPS - 1)[None, :]
    factors = tl.load(coarse + output[:, None] * ((INPUTS + SPAN - 1) // SPAN) + group * GROUP // SPAN).to(tl.float32)
    if fine is not None:
        factors *= tl.load(fine + output[:, None] * GROUPS + group).to(tl.float32)
    return factors[:, :, None]


@triton.jit
def expand(
    weights: tl.tensor,
    high_bits: tl.tensor,
    scales: tl.tensor,
    multipliers: tl.tensor,
    offsets: tl.tensor,
    minimums: tl.tensor,
    output: tl.tensor,
    start: tl.tensor,
    INPUTS: tl.constexpr,
    LOW: tl.constexpr,
    HIGH: tl.constexpr,
    VALUES: tl.constexpr,
    ZERO: tl.constexpr,
    SPAN: tl.constexpr,
    GROUP: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tl.tensor:
    """[outputs, DEPTH] weights from input `start` on, in float32. Those past the last input are finite."""
    levels = _unpack(weights, output, start, INPUTS, LOW, DEPTH)
    if HIGH > 0:
        levels |= _unpack(high_bits, output, start, INPUTS, HIGH, DEPTH) << LOW
    # By their bits, since not every architecture converts these types, and converting an integer is slow.
    if VALUES == "fp8":
        halves = ((levels & 0x80) << 8 | (levels & 0x7F) << 7).to(tl.uint16)
        values = halves.to(tl.float16, bitcast=True).to(tl.float32) * 256.0
    elif VALUES == "fp4":
        halves = ((levels & 8) << 12 | (levels & 7) << 9).to(tl.uint16)
        values = halves.to(tl.float16, bitcast=True).to(tl.float32) * 32768.0
    else:
        values = (levels | 0x4B000000).to(tl.float32, bitcast=True) - (8388608.0 + ZERO)
    grouped = tl.reshape(values, (output.shape[0], DEPTH // GROUP, GROUP))
    grouped *= _factors(scales, multipliers, output, start, INPUTS, SPAN, GROUP, DEPTH)
    if offsets is not None:
        grouped -= _factors(offsets, minimums, output, start, INPUTS, SPAN, GROUP, DEPTH)
    return tl.reshape(grouped, (output.shape[0], DEPTH))


@triton.jit(do_not_specialize=["count"])
def _look_up(
    ids: tl.tensor,
    result: tl.tensor,
    count: tl.tensor,
    weights: tl.tensor,
    high_bits: tl.tensor,
    scales: tl.tensor,
    multipliers: tl.tensor,
    offsets: tl.tensor,
    minimums: tl.tensor,
    INPUTS: tl.constexpr,
    LOW: tl.constexpr,
    HIGH: tl.constexpr,
    VALUES: tl.constexpr,
    ZERO: tl.constexpr,
    SPAN: tl.constexpr,
    GROUP: tl.constexpr,
    DEPTH: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    start = tl.program_id(1) * DEPTH
    output = tl.load(ids + row, row < count, 0)
    values = expand(
        weights, high_bits, scales, multipliers, offsets, minimums, output, start,
        INPUTS, LOW, HIGH, VALUES, ZERO, SPAN, GROUP, DEPTH,
    )  # fmt: skip
    column = start + tl.arange(0, DEPTH)[None, :]
    tl.store(result + row[:, None] * INPUTS + column, values, (row[:, None] < count) & (column < INPUTS))


def look_up(tiles: Tiles, matrix: Packed, ids: torch.Tensor) -> torch.Tensor:
    """[ids, inputs], in float32."""
    if not matrix.form:
        return matrix.arrays.weights.index_select(0, ids).float()
    result = ids.new_empty(len(ids), matrix.inputs, dtype=torch.float32)
    grid = blocks(len(ids), _LOOKED_UP), blocks(matrix.inputs, tiles.depth)
    launch(
        _look_up,
        grid,
        ids,
        result,
        len(ids),
        *matrix.arrays[:-1],
        **matrix.format(),
        DEPTH=tiles.depth,
        ROWS=_LOOKED_UP,
    )
    return result if matrix.order is None else torch.empty_like(result).index_copy_(1, matrix.order, result)
