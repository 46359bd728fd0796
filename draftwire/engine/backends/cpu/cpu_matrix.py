"""Weights in the order that the kernels read them.

A matrix is cut into strips of 64 outputs, and a strip is stored input by input, so that it is read as one stream.

    float32, float16   [inputs, 64]
    bfloat16           [inputs, 32, 2]: outputs j and j + 32 share a 32-bit lane; a shift or a mask widens either
    int8               for each group of 64 inputs, [32 pairs, 64, 2], then 64 float16 scales
    int4               the same with [32 pairs, 32, 2]: output j in a byte's low half, and j + 32 in its high half

A gated strip holds 32 gates and then the 32 outputs that they scale.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch.nn import functional

from draftwire.engine.backends.cpu.cpu_memory import WeightArena
from draftwire.engine.backends.cpu.kernels import _native
from draftwire.engine.backends.cpu.kernels._native import GROUP, STRIP
from draftwire.engine.models.layers.ops import SILU, Activation

HALF = STRIP // 2
FORMATS = {torch.float32: _native.FLOAT32, torch.float16: _native.FLOAT16, torch.bfloat16: _native.BFLOAT16}
_QUANTIZED = {"int8": _native.INT8, "int4": _native.INT4}
_BATCH_ITEMS = 1 << 19  # weights packed at a time: their temporary copies stay in the processor's cache


class PackedMatrix:
    def __init__(
        self,
        weight: torch.Tensor,
        bias: torch.Tensor | None,
        gated: bool | Activation,
        dtype: torch.dtype,
        quantization: str,
        arena: WeightArena,
    ) -> None:
        self.activation = gated if isinstance(gated, Activation) else SILU
        gated = bool(gated)
        self.inputs = weight.shape[1]
        self.outputs = len(weight) // 2 if gated else len(weight)
        self.gated = gated
        self.format = _QUANTIZED.get(quantization, FORMATS[dtype])
        self._dtype = dtype
        strips = -(-len(weight) // STRIP)
        self.bias = None if bias is None else _strips(bias.float()[:, None], gated, 0, strips).clone()

        def pack(first: int, count: int) -> torch.Tensor:
            return _pack(_strips(weight, gated, first, count).to(dtype), self.format).reshape(-1).view(torch.uint8)

        strip_bytes = len(pack(0, 1))
        self.data = arena.take(strips * strip_bytes)
        batch = max(1, _BATCH_ITEMS // (STRIP * self.inputs))
        for first in range(0, strips, batch):
            count = min(batch, strips - first)
            self.data[first * strip_bytes : (first + count) * strip_bytes] = pack(first, count)

    def rows(self, ids: Sequence[int]) -> torch.Tensor:
        strip, column = np.divmod(ids, STRIP)
        if self.format == _native.BFLOAT16:
            column = column % HALF * 2 + column // HALF
        items = self.data.numpy().view(f"i{self._dtype.itemsize}").reshape(-1, self.inputs, STRIP)
        return torch.from_numpy(items[strip, :, column]).view(self._dtype).float()


def _strips(weight: torch.Tensor, gated: bool, first: int, count: int) -> torch.Tensor:
    """[count, STRIP, inputs], padded with zeros past the last output."""
    height = HALF if gated else STRIP
    parts = [part[first * height : (first + count) * height] for part in (weight.chunk(2) if gated else [weight])]
    if missing := count * height - len(parts[0]):
        parts = [functional.pad(part, (0, 0, 0, missing)) for part in parts]
    return torch.cat([part.reshape(count, height, -1) for part in parts], dim=1)


def _pack(strips: torch.Tensor, format: int) -> torch.Tensor:
    if format == _native.BFLOAT16:
        return torch.stack(strips.chunk(2, dim=1), dim=-1).view(torch.int32).transpose(1, 2)
    if format in (_native.FLOAT32, _native.FLOAT16):
        return strips.transpose(1, 2)
    groups = functional.pad(strips.float(), (0, -strips.shape[2] % GROUP)).unflatten(2, (-1, GROUP))
    levels, scales = _quantize(groups, 127 if format == _native.INT8 else 7)
    if format == _native.INT4:
        levels = levels[:, :HALF] & 15 | levels[:, HALF:] << 4
    pairs = levels.view(torch.int16).permute(0, 2, 3, 1).flatten(2)
    return torch.cat([pairs, scales.view(torch.int16).squeeze(3).transpose(1, 2)], dim=2)


def _quantize(groups: torch.Tensor, top: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Levels and a float16 scale for each group along the last dimension."""
    low, high = groups.amin(-1, keepdim=True), groups.amax(-1, keepdim=True)
    # The extreme weight takes the extra negative level, which matters when there are only 16.
    scales = (torch.where(high > -low, high, low) / -(top + 1)).half()
    levels = (groups / scales.float()).nan_to_num_(0).round_().clamp_(-top - 1, top)
    return levels.to(torch.int8), scales
