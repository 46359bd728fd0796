"""Quantized weights in the order that the kernels read them.

A matrix of integers is a `struct form` and then its strips of 64 outputs. A strip is a run of spans, and a span is

    64 scales, and 64 offsets if it has any, laid out as one input of a float matrix is
    for each block of 32 inputs:
        64 multipliers for each group, and 64 minimums, if it has any: [16, 4], so byte i of lane j is output 16i + j's
        levels: [4 columns, bits lines, 16 outputs, 4 inputs]

Line q of 8-bit levels holds inputs 4q to 4q + 3, which are quad q. Narrower levels have the low four bits of quads q
and q + 4 in line q, and their other bits in the lines after those, the first quad's lowest. Groups are 16 inputs wide
with 6 bits, and otherwise the whole block.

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
from draftwire.engine.backends.cpu.kernels._native import BLOCK, STRIP
from draftwire.engine.models.layers.ops import Activation, Function, Program
from draftwire.engine.weights.quantized import Blocks, Form, QuantizedMatrix, Weight

_HEADER = struct.Struct("PN8i16x")  # `struct form`, padded to a line
_COLUMN = 16
_FP8_BLOCK = 128
_FP8_STEP = 256  # the kernels move an E4M3's bits into a float16, whose exponent's bias is 8 more


def has_kernel(weight: Weight) -> bool:
    if not isinstance(weight, QuantizedMatrix):
        return False
    form = weight.form
    if form.values == "fp8":
        return weight.order is None and (form.span >= weight.inputs or form.span % _FP8_BLOCK == 0)
    return (form.span >= weight.inputs or form.span % BLOCK == 0) and (form.group == BLOCK or form.bits <= 6)


def alike_runs(parts: Sequence[Weight]) -> list[list[Weight]]:
    """The neighbours that can be stacked into one matrix."""

    def layout(weight: Weight) -> object:
        if not isinstance(weight, QuantizedMatrix):
            return None
        dtypes = [None if each is None else each.dtype for each in weight[:1].blocks()]
        return weight.form, dtypes, None if weight.order is None else weight.order.tolist()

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
            self.format = _native.GROUPED
            self._fill(arena, lambda first, count: _pack(form, strips(first, count)), _HEADER.size)
            self.data[: _HEADER.size] = torch.tensor(list(self._header(form, parts[0][:1].blocks())))

    def rows(self, ids: Sequence[int]) -> torch.Tensor:
        expect(all(0 <= row < self.outputs for row in ids))
        if self.format == _native.GROUPED:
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
            *(each is not None for each in (sample.multipliers, sample.offsets, sample.minimums)),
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
    return 6 if form.group < BLOCK else next(bits for bits in (4, 5, 6, 8) if bits >= form.bits)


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
    of_block = []
    for factors in strips.multipliers, strips.minimums:
        if factors is not None:
            groups = _widened(factors, blocks * BLOCK // form.group)
            groups = groups.repeat_interleave(2, dim=2) if bits == 6 and form.group == BLOCK else groups
            of_block.append(groups.unflatten(1, (-1, _COLUMN)).transpose(1, 3))
    quads = _widened(strips.levels, blocks * BLOCK).view(torch.int32).view(count, -1, _COLUMN, blocks, BLOCK // 4)
    of_block.append(_lines(quads.permute(0, 3, 1, 4, 2).contiguous(), bits))
    return _interleave([*of_span, _interleave(of_block, count * blocks)], count * spans)


def _lines(quads: torch.Tensor, bits: int) -> torch.Tensor:
    """From [..., 8 quads, 16 outputs] to [..., bits lines, 16 outputs]."""
    if bits == 8:
        return quads
    low = quads & 0x0F0F0F0F if bits > 4 else quads
    lines = low[..., :4, :] | low[..., 4:, :] << 4
    if bits == 4:
        return lines
    high = ((quads ^ low) >> 4).unflatten(-2, (bits - 4, -1))
    shifts = torch.arange(0, 8, bits - 4, dtype=torch.int32)[:, None]
    return torch.cat([lines, (high << shifts).sum(-2, dtype=torch.int32)], dim=-2)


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
