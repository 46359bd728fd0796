"""A matrix as the kernels read it, and the expansion of a quantized one in registers.

A tensor core wants 32 inputs of a row of weights shared out among four threads, which take turns to hold `HELD`
consecutive ones. A *word* has the eight levels of one thread, which so expands what it loads and passes nothing on.
The even inputs are in a word's low half, and the odd ones in its high half.

Triton works in that layout only if the weights are made from loads and constants alone. An arange among the operands,
or another `HELD` than it has chosen, gives the same result by way of shared memory. `make compile-triton` reports that.

A weight is its stored value, rounded once to the model's float type. Where 16-bit arithmetic gives that too, the matrix
is *narrow*, and each instruction expands two weights. The others are expanded in float32.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from draftwire.engine.backends.triton.launching import blocks, launch
from draftwire.engine.models.layers.ops import Activation
from draftwire.engine.weights.quantized import NVFP4, TABLES, Form

CHUNK = tl.constexpr(32)  # inputs, whose levels fill four words
ALIGNMENT = tl.constexpr(16)  # the factors are padded to a multiple of this many outputs

_BOTH = tl.constexpr(0x00010001)  # a number times this is in both halves of a word
# IQ4's values plus 128, a byte each, in two words
_IQ4_LOW, _IQ4_HIGH = (
    tl.constexpr(
        int.from_bytes(bytes(value + 128 for value in TABLES["iq4"][first : first + 8]), "little", signed=True)
    )
    for first in (0, 8)
)
_LOOKED_UP = 16, 128  # rows and columns of an embedding, for each program
_PLAIN = tl.constexpr("plain")  # Triton 3.6 cannot compile a bare string as a default


class Arrays(NamedTuple):
    """A gated matrix's outputs alternate: gate, up, gate, up."""

    weights: torch.Tensor  # [outputs, inputs] floats; or the levels' low bits, as [outputs, words]
    high_bits: torch.Tensor | None = None  # of levels of 3, 5 or 6 bits, likewise
    # These four are those of `Blocks`, transposed and padded. A tile's then lie together, and can be loaded ahead.
    # Minimums without offsets are zero points. Q2_K's minimums are the high halves of its multipliers.
    scales: torch.Tensor | None = None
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
    held: int = 0
    planes: tuple[int, int] = (0, 0)  # the widths of a level's low and high parts
    narrow: bool = False
    grid: torch.Tensor | None = None  # IQ3_S's, with a row's four magnitudes in each int32

    @property
    def outputs(self) -> int:
        return len(self.arrays.weights) // (2 if self.activation else 1)

    @property
    def output_scales(self) -> torch.Tensor | None:
        """Those that multiply the finished sums. Without them NVFP4's weights have six bits, so none is rounded."""
        return self.arrays.scales if self.narrow and self.form == NVFP4 else None

    def format(self) -> dict[str, Any]:
        """The constants that `expand` takes."""
        form, (low, high) = self.form or Form(0, 0), self.planes
        names = {"VALUES": form.values, "ZERO": form.zero, "SPAN": form.span, "GROUP": form.group, "HELD": self.held}
        return {"OUTPUTS": len(self.arrays.weights), "INPUTS": self.inputs, "LOW": low, "HIGH": high, **names}


@triton.jit
def _pairs(
    words: tl.tensor,
    output: tl.tensor,
    start: tl.tensor,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    BITS: tl.constexpr,
    HELD: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tl.tensor:
    """[outputs, DEPTH // 2] words, each shifted so that its two halves begin with the levels of neighbouring inputs."""
    WORDS: tl.constexpr = (INPUTS + CHUNK - 1) // CHUNK * 4
    word = start // DEPTH * (DEPTH // 8) + tl.arange(0, DEPTH // 8)[None, :]
    loaded = tl.load(words + output[:, None] * WORDS + word, (output[:, None] < OUTPUTS) & (word < WORDS), 0)
    twos = tl.join(loaded, loaded >> 2 * BITS)
    fours = tl.join(twos, twos >> BITS)
    by_thread = tl.reshape(fours, (output.shape[0], DEPTH // CHUNK, 4, 8 // HELD, HELD // 2))
    return tl.reshape(tl.permute(by_thread, (0, 1, 3, 2, 4)), (output.shape[0], DEPTH // 2))


@triton.jit
def _halves(pairs: tl.tensor, BITS: tl.constexpr, HELD: tl.constexpr) -> tl.tensor:
    """[outputs, DEPTH]. With this type, all of Triton's releases choose the same `HELD`."""
    HALF: tl.constexpr = tl.int16 if HELD == 8 else tl.int32
    return tl.interleave(pairs.to(HALF), (pairs >> 4 * BITS).to(HALF))


@triton.jit
def _narrow_values(
    pairs: tl.tensor, VALUES: tl.constexpr, ZERO: tl.constexpr, HELD: tl.constexpr, TYPE: tl.constexpr
) -> tl.tensor:
    """Of 4-bit levels, exactly, in a type of 16 bits. Each instruction then works on two of them."""
    MANTISSA: tl.constexpr = TYPE.fp_mantissa_width
    if VALUES == "fp4" or VALUES == "nvfp4":
        bits = (pairs & 8 * _BOTH) << 12 | (pairs & 7 * _BOTH) << MANTISSA - 1
        tiny = _halves(bits, 4, HELD).to(tl.int16).to(TYPE, bitcast=True)
        values = tiny * tl.full((1, 1), 2.0**TYPE.exponent_bias, tl.float32).to(TYPE)
    else:
        bits = pairs & 15 * _BOTH | (TYPE.exponent_bias + MANTISSA << MANTISSA) * _BOTH
        raised = _halves(bits, 4, HELD).to(tl.int16).to(TYPE, bitcast=True)
        values = raised - tl.full((1, 1), (1 << MANTISSA) + ZERO, tl.float32).to(TYPE)
    return values


@triton.jit
def _wide_values(levels: tl.tensor, VALUES: tl.constexpr, ZERO: tl.constexpr) -> tl.tensor:
    """In float32. By their bits, since not every architecture converts these types, and converting integers is slow."""
    if VALUES == "fp8":
        halves = ((levels & 0x80) << 8 | (levels & 0x7F) << 7).to(tl.uint16)
        values = halves.to(tl.float16, bitcast=True).to(tl.float32) * 256.0
    elif VALUES == "iq4":
        table = tl.where(levels < 8, _IQ4_LOW, _IQ4_HIGH)
        raised = (table >> (levels & 7) * 8).to(tl.int32) & 255
        values = (raised | 0x4B000000).to(tl.float32, bitcast=True) - (8388608.0 + 128)
    elif VALUES == "fp4" or VALUES == "nvfp4":
        halves = ((levels & 8) << 12 | (levels & 7) << 9).to(tl.uint16)
        values = halves.to(tl.float16, bitcast=True).to(tl.float32) * 32768.0
    else:
        values = (levels | 0x4B000000).to(tl.float32, bitcast=True) - (8388608.0 + ZERO)
    return values


@triton.jit
def _fields(
    part: tl.tensor,  # [outputs, 1]: where it begins in each row
    exists: tl.tensor,
    first: tl.tensor,
    BYTES: tl.constexpr,
    BITS: tl.constexpr,
    COUNT: tl.constexpr,
) -> tl.tensor:
    """[outputs, COUNT] numbers from the `first` on, which follow one another from the lowest bit up."""
    byte = first // COUNT * (COUNT * BITS // 8) + tl.arange(0, COUNT * BITS // 8)[None, :]
    loaded = tl.load(part + byte, exists & (byte < BYTES), 0).to(tl.int32)
    fields = loaded[:, :, None] >> BITS * tl.arange(0, 8 // BITS) & (1 << BITS) - 1
    return tl.reshape(fields, (part.shape[0], COUNT))


@triton.jit
def _grid_values(
    weights: tl.tensor,
    iq3_grid: tl.tensor,
    output: tl.tensor,
    start: tl.tensor,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tl.tensor:
    """IQ3_S's, in float32. A row has the low bytes of its quads' rows in the grid, its signs, and their ninth bits."""
    CHUNKS: tl.constexpr = (INPUTS + CHUNK - 1) // CHUNK
    row, exists = weights + output[:, None] * (13 * CHUNKS), output[:, None] < OUTPUTS
    low_bytes = _fields(row, exists, start // 4, 8 * CHUNKS, 8, DEPTH // 4)
    signs = _fields(row + 8 * CHUNKS, exists, start // 4, 4 * CHUNKS, 4, DEPTH // 4)
    ninth_bits = _fields(row + 12 * CHUNKS, exists, start // 4, CHUNKS, 1, DEPTH // 4)
    place = tl.arange(0, 4)
    magnitudes = tl.load(iq3_grid + (low_bytes | ninth_bits << 8))[:, :, None] >> 8 * place & 15
    values = (magnitudes | 0x4B000000).to(tl.float32, bitcast=True) - 8388608.0
    signed = values.to(tl.int32, bitcast=True) | signs[:, :, None] >> place << 31
    return tl.reshape(signed.to(tl.float32, bitcast=True), (output.shape[0], DEPTH))


@triton.jit
def _for_each_input(
    factors: tl.tensor,
    output: tl.tensor,
    start: tl.tensor,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    SHARING: tl.constexpr,  # inputs that have one factor
    DEPTH: tl.constexpr,
    STORED: tl.constexpr = _PLAIN,  # or in the "low" or the "high" half of a byte, or as an "fp8"'s bits
) -> tl.tensor:
    """[outputs, DEPTH], in float32."""
    STRIDE: tl.constexpr = (OUTPUTS + ALIGNMENT - 1) // ALIGNMENT * ALIGNMENT
    # A run of inputs has one factor. Triton loads ahead only what gives each thread 32 bits, so runs are kept short.
    LONGEST: tl.constexpr = DEPTH * factors.dtype.element_ty.primitive_bitwidth // 64
    RUN: tl.constexpr = LONGEST if SHARING >= INPUTS else min(SHARING & -SHARING, LONGEST)
    index = tl.minimum(start + RUN * tl.arange(0, DEPTH // RUN), INPUTS - 1) // SHARING
    loaded = tl.load(factors + index[None, :] * STRIDE + output[:, None], output[:, None] < STRIDE, 0)
    if STORED == "low":
        loaded &= 15
    elif STORED == "high":
        loaded = loaded >> 4 & 15
    elif STORED == "fp8":
        loaded = _wide_values(loaded.to(tl.int32), "fp8", 0)
    runs = tl.broadcast_to(loaded.to(tl.float32)[:, :, None], (output.shape[0], DEPTH // RUN, RUN))
    return tl.reshape(runs, (output.shape[0], DEPTH))


@triton.jit
def expand(
    weights: tl.tensor,
    high_bits: tl.tensor,
    scales: tl.tensor,
    multipliers: tl.tensor,
    offsets: tl.tensor,
    minimums: tl.tensor,
    iq3_grid: tl.tensor,
    output: tl.tensor,
    start: tl.tensor,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    LOW: tl.constexpr,
    HIGH: tl.constexpr,
    VALUES: tl.constexpr,
    ZERO: tl.constexpr,
    SPAN: tl.constexpr,
    GROUP: tl.constexpr,
    HELD: tl.constexpr,
    NARROW: tl.constexpr,
    DEPTH: tl.constexpr,
    TYPE: tl.constexpr,
) -> tl.tensor:
    """[outputs, DEPTH] weights from input `start` on. Those past the last input are finite."""
    if VALUES == "iq3":
        values = _grid_values(weights, iq3_grid, output, start, OUTPUTS, INPUTS, DEPTH)
    elif NARROW:
        pairs = _pairs(weights, output, start, OUTPUTS, INPUTS, LOW, HELD, DEPTH)
        values = _narrow_values(pairs, VALUES, ZERO, HELD, TYPE)
    else:
        pairs = _pairs(weights, output, start, OUTPUTS, INPUTS, LOW, HELD, DEPTH)
        levels = _halves(pairs, LOW, HELD).to(tl.int32) & (1 << LOW) - 1
        if HIGH > 0:
            high_pairs = _pairs(high_bits, output, start, OUTPUTS, INPUTS, HIGH, HELD, DEPTH)
            levels |= (_halves(high_pairs, HIGH, HELD).to(tl.int32) & (1 << HIGH) - 1) << LOW
        values = _wide_values(levels, VALUES, ZERO)
    if minimums is not None and offsets is None:
        values -= _for_each_input(minimums, output, start, OUTPUTS, INPUTS, GROUP, DEPTH).to(values.dtype)

    SHARE_A_BYTE: tl.constexpr = LOW + HIGH == 2
    STORED: tl.constexpr = "fp8" if VALUES == "nvfp4" else "low" if SHARE_A_BYTE else "plain"
    if NARROW and VALUES == "nvfp4":  # its scales are `output_scales`
        scale = _for_each_input(multipliers, output, start, OUTPUTS, INPUTS, GROUP, DEPTH, STORED)
    else:
        scale = _for_each_input(scales, output, start, OUTPUTS, INPUTS, SPAN, DEPTH)
        if multipliers is not None:
            scale *= _for_each_input(multipliers, output, start, OUTPUTS, INPUTS, GROUP, DEPTH, STORED)
    values *= scale.to(values.dtype)

    if offsets is not None:
        offset = _for_each_input(offsets, output, start, OUTPUTS, INPUTS, SPAN, DEPTH)
        if SHARE_A_BYTE:
            offset *= _for_each_input(multipliers, output, start, OUTPUTS, INPUTS, GROUP, DEPTH, "high")
        elif minimums is not None:
            offset *= _for_each_input(minimums, output, start, OUTPUTS, INPUTS, GROUP, DEPTH)
        values -= offset
    return values.to(TYPE)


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
    iq3_grid: tl.tensor,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    LOW: tl.constexpr,
    HIGH: tl.constexpr,
    VALUES: tl.constexpr,
    ZERO: tl.constexpr,
    SPAN: tl.constexpr,
    GROUP: tl.constexpr,
    HELD: tl.constexpr,
    DEPTH: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    start = tl.program_id(1) * DEPTH
    output = tl.load(ids + row, row < count, 0)
    values = expand(
        weights, high_bits, scales, multipliers, offsets, minimums, iq3_grid, output, start,
        OUTPUTS, INPUTS, LOW, HIGH, VALUES, ZERO, SPAN, GROUP, HELD, False, DEPTH, tl.float32,
    )  # fmt: skip
    column = start + tl.arange(0, DEPTH)[None, :]
    tl.store(result + row[:, None] * INPUTS + column, values, (row[:, None] < count) & (column < INPUTS))


def look_up(matrix: Packed, ids: torch.Tensor) -> torch.Tensor:
    """[ids, inputs], in float32."""
    if not matrix.form:
        return matrix.arrays.weights.index_select(0, ids).float()
    result = ids.new_empty(len(ids), matrix.inputs, dtype=torch.float32)
    rows, depth = _LOOKED_UP
    grid = blocks(len(ids), rows), blocks(matrix.inputs, depth)
    arrays = *matrix.arrays[:-1], matrix.grid
    launch(_look_up, grid, ids, result, len(ids), *arrays, **matrix.format(), DEPTH=depth, ROWS=rows)
    return result if matrix.order is None else torch.empty_like(result).index_copy_(1, matrix.order, result)
