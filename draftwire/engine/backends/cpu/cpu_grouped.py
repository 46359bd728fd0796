"""Quantized weights in the order that the kernels read them.

A matrix of integers is a `struct form` and then its strips of 64 outputs. A strip is a run of spans, and a span is

    64 scales, and 64 offsets if it has any, laid out as one input of a float matrix is
    for each block of 32 inputs:
        64 minimums, if it has any
        levels: [4 columns, bits lines, 16 outputs, 4 inputs]

A K-quant's span has 8 blocks, and is

    64 scales in float16
    except in Q6_K, 64 offsets in float16, and minimums: [4 pairs of blocks, 64, 2]
    multipliers: [groups, 64]
    levels: [4 columns, 8 blocks, bits lines, 16 outputs, 4 inputs]

Line q of 8-bit levels holds inputs 4q to 4q + 3, which are quad q. With 4 bits, line i holds quads 2i and 2i + 1; a
fifth bit is in a fifth line, the first quad's lowest. With 6 bits, three lines hold three quads, and in their highest
bits a fourth.

An FP8 strip has, for each block of 128 inputs, [128, 64] bytes and then 64 scales in float32.
"""

import struct
from collections.abc import Callable, Sequence
from functools import partial
from itertools import groupby

import torch
from torch.nn import functional

from draftwire.engine.backends.cpu.cpu_matrix import FORMATS, CpuMatrix, as_bytes, pack_floats
from draftwire.engine.backends.cpu.cpu_memory import WeightArena
from draftwire.engine.backends.cpu.cpu_recorder import expect
from draftwire.engine.backends.cpu.kernels import _native
from draftwire.engine.backends.cpu.kernels._native import BLOCK, SPAN, STRIP
from draftwire.engine.models.layers.ops import Activation, Function, Program
from draftwire.engine.weights.quantized import Blocks, Form, QuantizedMatrix, Weight

_HEADER = struct.Struct("PN7i20x")  # `struct form`, padded to a line
_COLUMN = 16
_WITH_MINIMUMS = [torch.uint8, torch.float16, torch.int8, torch.float16, torch.uint8]
_K_QUANTS = {  # and the types of their `Blocks`. Their minimums have six bits.
    Form(4, SPAN): _WITH_MINIMUMS,
    Form(5, SPAN): _WITH_MINIMUMS,
    Form(6, SPAN, zero=32, group=16): [torch.uint8, torch.float16, torch.int8, None, None],
}
_FP8_BLOCK = 128
_FP8_STEP = 256  # the kernels move an E4M3's bits into a float16, whose exponent's bias is 8 more


def has_kernel(weight: Weight) -> bool:
    if not isinstance(weight, QuantizedMatrix):
        return False
    form = weight.form
    if form.values == "fp8":
        return weight.order is None and (form.span >= weight.inputs or form.span % _FP8_BLOCK == 0)
    sample = weight[:1].blocks()
    if sample.multipliers is not None:
        return form in _K_QUANTS and _dtypes(sample) == _K_QUANTS[form]
    return (form.span >= weight.inputs or form.span % BLOCK == 0) and form.group == BLOCK


def _dtypes(blocks: Blocks) -> list[torch.dtype | None]:
    return [None if each is None else each.dtype for each in blocks]


def alike_runs(parts: Sequence[Weight]) -> list[list[Weight]]:
    """The neighbours that can be stacked into one matrix."""

    def layout(weight: Weight) -> object:
        if not isinstance(weight, QuantizedMatrix):
            return None
        return weight.form, _dtypes(weight[:1].blocks()), None if weight.order is None else weight.order.tolist()

    return [list(run) for _, run in groupby(parts, layout)]


class GroupedMatrix(CpuMatrix):
    def __init__(
        self,
        parts: Sequence[QuantizedMatrix],
        bias: torch.Tensor | None,
        gated: bool | Activation,
        arena: WeightArena,
        compile: Callable[[Function], Program],
    ) -> None:
        """The parts are alike, and have a kernel."""
        super().__init__(sum(map(len, parts)), parts[0].inputs, bias, gated)
        form, order, strips = parts[0].form, parts[0].order, partial(self._read_strips, parts)
        self._order = None if order is None else order.to(torch.int32, copy=True)
        self._embed = compile(lambda ops, ids: [ops.embed(ids, self)])
        if form.values == "fp8":
            self.format = _native.FLOAT8
            self._fill(arena, lambda first, count: _pack_fp8(form, strips(first, count)))
        else:
            sample = parts[0][:1].blocks()
            self.format = _native.GROUPED if sample.multipliers is None else _native.K_QUANT
            pack = _pack if self.format == _native.GROUPED else _pack_k_quant
            self._fill(arena, lambda first, count: pack(form, strips(first, count)), _HEADER.size)
            self.data[: _HEADER.size] = torch.tensor(list(self._header(form, sample)))

    def rows(self, ids: Sequence[int]) -> torch.Tensor:
        expect(all(0 <= row < self.outputs for row in ids))
        if self.format != _native.FLOAT8:
            return self._embed(torch.tensor(ids, dtype=torch.float32)[:, None])[0]
        blocks = self.data.view(self.strips, -1, _FP8_BLOCK + 4, STRIP)
        strip, column = torch.tensor(ids) // STRIP, torch.tensor(ids) % STRIP
        scales = blocks[:, :, _FP8_BLOCK:].flatten(2).view(torch.float32)[strip, :, column] / _FP8_STEP
        values = blocks[strip, :, :_FP8_BLOCK, column].view(torch.float8_e4m3fn).float()
        return (values * scales[..., None]).flatten(1)[:, : self.inputs]

    def _read_strips(self, parts: Sequence[QuantizedMatrix], first: int, count: int) -> Blocks:
        """With each tensor as [count, STRIP, width]."""
        halves = [_read(parts, rows) for rows in self._row_ranges(first, count)]
        return _join(halves, partial(self._as_strips, count=count))

    def _header(self, form: Form, sample: Blocks) -> bytes:
        return _HEADER.pack(
            0 if self._order is None else self._order.data_ptr(),
            (len(self.data) - _HEADER.size) // self.strips,
            _stored_bits(form),
            form.values == "fp4",
            form.zero,
            _span_blocks(form, self.inputs),
            FORMATS[_scale_dtype(sample)],
            sample.offsets is not None,
            sample.minimums is not None,
        )


def _read(parts: Sequence[QuantizedMatrix], rows: range) -> Blocks:
    pieces, top = [], 0
    for part in parts:
        if rows.start < top + len(part) and top < rows.stop:
            pieces.append(part[max(rows.start - top, 0) : rows.stop - top].blocks())
        top += len(part)
    return _join(pieces, torch.cat) if len(pieces) > 1 else pieces[0]


def _join(pieces: Sequence[Blocks], join: Callable[[list[torch.Tensor]], torch.Tensor]) -> Blocks:
    levels, scales, *optional = map(list, zip(*pieces, strict=True))
    return Blocks(join(levels), join(scales), *(None if same[0] is None else join(same) for same in optional))


def _stored_bits(form: Form) -> int:
    return next(bits for bits in (4, 5, 6, 8) if bits >= form.bits)


def _span_blocks(form: Form, inputs: int) -> int:
    return -(-min(form.span, inputs) // BLOCK)


def _scale_dtype(blocks: Blocks) -> torch.dtype:
    dtype = blocks.scales.dtype
    return dtype if dtype in FORMATS and (blocks.offsets is None or blocks.offsets.dtype == dtype) else torch.float32


def _widened(tensor: torch.Tensor, width: int) -> torch.Tensor:
    missing = width - tensor.shape[-1]
    return functional.pad(tensor, (0, missing)) if missing else tensor.contiguous()


def _pack(form: Form, strips: Blocks) -> torch.Tensor:
    (count, _, inputs), spans, bits = strips.levels.shape, strips.scales.shape[2], _stored_bits(form)
    blocks, dtype = spans * _span_blocks(form, inputs), _scale_dtype(strips)
    of_span = [pack_floats(each.to(dtype)) for each in (strips.scales, strips.offsets) if each is not None]
    of_block = [_lines(strips.levels, blocks, bits).transpose(1, 2)]
    if strips.minimums is not None:
        of_block.insert(0, _widened(strips.minimums, blocks).transpose(1, 2))
    return _interleave([*of_span, _interleave(of_block, count * blocks)], count * spans)


def _pack_k_quant(form: Form, strips: Blocks) -> torch.Tensor:
    count, _, spans = strips.scales.shape
    blocks = spans * SPAN // BLOCK
    assert strips.multipliers is not None
    parts = [strips.scales.transpose(1, 2)]
    if strips.offsets is not None and strips.minimums is not None:
        pairs = _widened(strips.minimums, blocks).view(torch.int16)
        parts += [strips.offsets.transpose(1, 2), pairs.transpose(1, 2)]
    parts.append(_widened(strips.multipliers, spans * SPAN // form.group).transpose(1, 2))
    parts.append(_lines(strips.levels, blocks, form.bits).unflatten(2, (spans, -1)).transpose(1, 2))
    return _interleave(parts, count * spans)


def _lines(levels: torch.Tensor, blocks: int, bits: int) -> torch.Tensor:
    """From bytes [strips, STRIP, inputs] to words [strips, 4 columns, blocks, bits lines, 16 outputs]."""
    words = _widened(levels, blocks * BLOCK).view(torch.int32).view(len(levels), -1, _COLUMN, blocks, BLOCK // 4)
    quads = words.permute(0, 1, 3, 4, 2).contiguous()
    if bits == 8:
        return quads
    if bits == 6:
        three, fourth = torch.split(quads.unflatten(-2, (2, 4)), 3, dim=-2)
        shifts = torch.tensor([[0], [2], [4]], dtype=torch.int32)
        return (three | (fourth >> shifts & 0x03030303) << 6).flatten(-3, -2)
    low = quads & 0x0F0F0F0F if bits == 5 else quads
    lines = low[..., ::2, :] | low[..., 1::2, :] << 4
    if bits == 4:
        return lines
    fifth = (quads ^ low) >> 4 << torch.arange(8, dtype=torch.int32)[:, None]
    return torch.cat([lines, fifth.sum(-2, keepdim=True, dtype=torch.int32)], dim=-2)


def _pack_fp8(form: Form, strips: Blocks) -> torch.Tensor:
    count, _, inputs = strips.levels.shape
    blocks = -(-inputs // _FP8_BLOCK)
    levels = _widened(strips.levels, blocks * _FP8_BLOCK)
    scales = strips.scales[..., torch.arange(blocks) * _FP8_BLOCK // form.span].float() * _FP8_STEP
    return _interleave([levels.transpose(1, 2), scales.transpose(1, 2)], count * blocks)


def _interleave(tensors: Sequence[torch.Tensor], pieces: int) -> torch.Tensor:
    """The bytes of each one's first piece, then of each one's second, and so on."""
    rows = [as_bytes(tensor, pieces) for tensor in tensors]
    return torch.cat(rows, dim=1) if len(rows) > 1 else rows[0]
