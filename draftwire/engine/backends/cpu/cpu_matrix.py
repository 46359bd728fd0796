"""Weights in the order that the kernels read them.

A matrix is cut into strips of 64 outputs, and a strip is stored input by input, so that it is read as one stream.

    float32, float16   [inputs, 64]
    bfloat16           [inputs, 32, 2]: outputs j and j + 32 share a 32-bit lane; a shift or a mask widens either
    int8               for each group of 64 inputs, [32 pairs, 64, 2], then 64 float16 scales
    int4               the same with [32 pairs, 32, 2]: output j in a byte's low half, and j + 32 in its high half

A gated strip holds 32 gates and then the 32 outputs that they scale.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch.nn import functional

from draftwire.engine.backends.cpu.cpu_memory import WeightArena
from draftwire.engine.backends.cpu.cpu_rounding import BITS, round_groups
from draftwire.engine.backends.cpu.kernels import _native
from draftwire.engine.backends.cpu.kernels._native import STRIP
from draftwire.engine.models.layers.ops import SILU, Activation, Matrix

HALF = STRIP // 2
FORMATS = {torch.float32: _native.FLOAT32, torch.float16: _native.FLOAT16, torch.bfloat16: _native.BFLOAT16}
_QUANTIZED = {"int8": _native.INT8, "int4": _native.INT4}
_BATCH_ITEMS = 1 << 19  # weights packed at a time: their temporary copies stay in the processor's cache


class CpuMatrix(Matrix):
    """What is the same in every format: which rows go into which strip."""

    format: int
    data: torch.Tensor

    def __init__(self, height: int, inputs: int, bias: torch.Tensor | None, gated: bool | Activation) -> None:
        self.activation = gated if isinstance(gated, Activation) else SILU
        self.gated = bool(gated)
        self.inputs = inputs
        self.outputs = height // 2 if gated else height
        self.strips = -(-height // STRIP)
        self.bias = None if bias is None else self._cut(bias.float()[:, None], 0, self.strips).clone()

    def _fill(self, arena: WeightArena, pack: Callable[[int, int], torch.Tensor], header: int = 0) -> None:
        """`pack` takes a first strip and a count."""
        strip_bytes = pack(0, 1).nbytes
        self.data = arena.take(header + self.strips * strip_bytes)
        strips = self.data[header:].view(self.strips, strip_bytes)
        batch = max(1, _BATCH_ITEMS // (STRIP * self.inputs))
        for first in range(0, self.strips, batch):
            count = min(batch, self.strips - first)
            strips[first : first + count] = as_bytes(pack(first, count), count)

    def _row_ranges(self, first: int, count: int) -> list[range]:
        """The rows that some strips hold: one range, or the gates' and the other half's."""
        tops = (0, self.outputs) if self.gated else (0,)
        height = STRIP // len(tops)
        return [range(top, top + self.outputs)[first * height : (first + count) * height] for top in tops]

    def _as_strips(self, halves: Sequence[torch.Tensor], count: int) -> torch.Tensor:
        """From the rows of each range to [count, STRIP, width], padded with zeros past the last output."""
        height = STRIP // len(halves)
        if missing := count * height - len(halves[0]):
            halves = [functional.pad(half, (0, 0, 0, missing)) for half in halves]
        return torch.cat([half.reshape(count, height, -1) for half in halves], dim=1)

    def _cut(self, weight: torch.Tensor, first: int, count: int) -> torch.Tensor:
        return self._as_strips([weight[rows.start : rows.stop] for rows in self._row_ranges(first, count)], count)


class PackedMatrix(CpuMatrix):
    def __init__(
        self,
        weight: torch.Tensor,
        bias: torch.Tensor | None,
        gated: bool | Activation,
        dtype: torch.dtype,
        quantization: str,
        arena: WeightArena,
    ) -> None:
        super().__init__(len(weight), weight.shape[1], bias, gated)
        self.format = _QUANTIZED.get(quantization, FORMATS[dtype])
        self._dtype = dtype

        def pack(first: int, count: int) -> torch.Tensor:
            strips = self._cut(weight, first, count).to(dtype)
            return _pack_pairs(strips, BITS[quantization]) if quantization in BITS else pack_floats(strips)

        self._fill(arena, pack)

    def rows(self, ids: Sequence[int]) -> torch.Tensor:
        strip, column = np.divmod(ids, STRIP)
        if self.format == _native.BFLOAT16:
            column = column % HALF * 2 + column // HALF
        items = self.data.numpy().view(f"i{self._dtype.itemsize}").reshape(-1, self.inputs, STRIP)
        return torch.from_numpy(items[strip, :, column]).view(self._dtype).float()


def as_bytes(tensor: torch.Tensor, *leading: int) -> torch.Tensor:
    return tensor.reshape(-1).view(torch.uint8).view(*leading, -1)


def pack_floats(strips: torch.Tensor) -> torch.Tensor:
    if strips.dtype == torch.bfloat16:
        return torch.stack(strips.chunk(2, dim=1), dim=-1).view(torch.int32).transpose(1, 2)
    return strips.transpose(1, 2)


def _pack_pairs(strips: torch.Tensor, bits: int) -> torch.Tensor:
    levels, scales = round_groups(strips, bits)
    if bits == 4:
        levels = levels[:, :HALF] & 15 | levels[:, HALF:] << 4
    pairs = levels.view(torch.int16).permute(0, 2, 3, 1).flatten(2)
    return torch.cat([pairs, scales.view(torch.int16).squeeze(3).transpose(1, 2)], dim=2)


@dataclass(frozen=True)
class JoinedMatrix:
    """Matrices that are stacked in the model but differ in form, as Q4_K_M's queries and values do."""

    parts: Sequence[CpuMatrix]

    def rows(self, ids: Sequence[int]) -> torch.Tensor:
        places = [(part, row) for part in self.parts for row in range(part.outputs)]
        return torch.cat([part.rows([row]) for part, row in (places[index] for index in ids)])


@dataclass(frozen=True)
class GatedPair:
    """A gate and its other half, where they differ in form and so cannot share a strip."""

    gate: CpuMatrix
    up: CpuMatrix
    activation: Activation

    def rows(self, ids: Sequence[int]) -> torch.Tensor:
        return JoinedMatrix([self.gate, self.up]).rows(ids)


AnyMatrix = CpuMatrix | JoinedMatrix | GatedPair
