"""A matrix that stays quantized: which kernel reads it, and its header. cpu_strips.py has the layouts."""

import struct
from collections.abc import Callable, Sequence
from functools import partial
from itertools import groupby

import torch

from draftwire.engine.backends.cpu import cpu_strips
from draftwire.engine.backends.cpu.cpu_matrix import FORMATS, CpuMatrix
from draftwire.engine.backends.cpu.cpu_memory import WeightArena
from draftwire.engine.backends.cpu.cpu_recorder import expect
from draftwire.engine.backends.cpu.cpu_strips import FP8_BLOCK, FP8_STEP, pack_fp8, pack_grouped, pack_k_quant
from draftwire.engine.backends.cpu.kernels import _native
from draftwire.engine.backends.cpu.kernels._native import BLOCK, SPAN, STRIP
from draftwire.engine.models.layers.ops import Activation, Function, Program
from draftwire.engine.weights.quantized import NVFP4, Q2_K, TABLES, Blocks, Form, QuantizedMatrix, Weight

_HEADER = struct.Struct("PPN6i16x")  # `struct form`, padded to a line
_WITH_MINIMUMS = [torch.uint8, torch.float16, torch.int8, torch.float16, torch.uint8]
_WITH_A_ZERO = [torch.uint8, torch.float16, torch.int8, None, None]
_K_QUANTS = {  # and the types of their `Blocks`. Their minimums have up to six bits.
    Q2_K: _WITH_MINIMUMS,
    Form(3, SPAN, zero=4, group=16): _WITH_A_ZERO,
    Form(4, SPAN): _WITH_MINIMUMS,
    Form(5, SPAN): _WITH_MINIMUMS,
    Form(6, SPAN, zero=32, group=16): _WITH_A_ZERO,
}
_TABLE_TYPES = {  # none has offsets, and those with a span of more than a block have multipliers
    Form(4, BLOCK, values="fp4"): _native.MXFP4,
    NVFP4: _native.NVFP4,
    Form(4, BLOCK, values="iq4"): _native.IQ4_NL,
    Form(4, SPAN, values="iq4"): _native.IQ4_XS,
    Form(4, SPAN, values="iq3"): _native.IQ3_S,
}


def has_kernel(weight: QuantizedMatrix) -> bool:
    form = weight.form
    if form.values == "fp8":
        return weight.order is None and (form.span >= weight.inputs or form.span % FP8_BLOCK == 0)
    sample = weight[:1].blocks()
    if form.values in TABLES:
        fits = sample.offsets is None and (sample.multipliers is None) == (form.span == BLOCK)
        return form in _TABLE_TYPES and fits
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
            self._fill(arena, lambda first, count: pack_fp8(form, strips(first, count)))
        else:
            sample = parts[0][:1].blocks()
            is_k_quant = form in _K_QUANTS and sample.multipliers is not None
            self.format = _native.K_QUANT if is_k_quant else _native.GROUPED
            pack = pack_k_quant if is_k_quant else pack_grouped
            self._fill(arena, lambda first, count: pack(form, strips(first, count)), _HEADER.size)
            self.data[: _HEADER.size] = torch.tensor(list(self._header(form, sample)))

    def rows(self, ids: Sequence[int]) -> torch.Tensor:
        expect(all(0 <= row < self.outputs for row in ids))
        if self.format != _native.FLOAT8:
            return self._embed(torch.tensor(ids, dtype=torch.float32)[:, None])[0]
        blocks = self.data.view(self.strips, -1, FP8_BLOCK + 4, STRIP)
        strip, column = torch.tensor(ids) // STRIP, torch.tensor(ids) % STRIP
        scales = blocks[:, :, FP8_BLOCK:].flatten(2).view(torch.float32)[strip, :, column] / FP8_STEP
        values = blocks[strip, :, :FP8_BLOCK, column].view(torch.float8_e4m3fn).float()
        return (values * scales[..., None]).flatten(1)[:, : self.inputs]

    def _read_strips(self, parts: Sequence[QuantizedMatrix], first: int, count: int) -> Blocks:
        """With each tensor as [count, STRIP, width]."""
        halves = [_read(parts, rows) for rows in self._row_ranges(first, count)]
        return _join(halves, partial(self._as_strips, count=count))

    def _header(self, form: Form, sample: Blocks) -> bytes:
        bits = form.bits if self.format == _native.K_QUANT else cpu_strips.stored_bits(form)
        return _HEADER.pack(
            0 if self._order is None else self._order.data_ptr(),
            cpu_strips.packed_grid().data_ptr() if form.values == "iq3" else 0,
            (len(self.data) - _HEADER.size) // self.strips,
            _TABLE_TYPES.get(form, bits),
            form.zero,
            cpu_strips.span_blocks(form, self.inputs),
            FORMATS[cpu_strips.scale_dtype(sample)],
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
