"""Quantizing float weights at load, for `--quantization`."""

import torch
from torch.nn import functional

from draftwire.engine.backends.cpu.kernels._native import GROUP
from draftwire.engine.weights.quantized import Blocks, Form, QuantizedMatrix

BITS = {"int8": 8, "int4": 4}


def round_groups(weight: torch.Tensor, bits: int) -> tuple[torch.Tensor, torch.Tensor]:
    """From [..., inputs]: signed levels [..., groups, GROUP], and float16 scales [..., groups, 1]."""
    groups = functional.pad(weight.float(), (0, -weight.shape[-1] % GROUP)).unflatten(-1, (-1, GROUP))
    low, high, zero = groups.amin(-1, keepdim=True), groups.amax(-1, keepdim=True), 1 << bits - 1
    # The extreme weight takes the extra negative level, which matters when there are only 16.
    scales = (torch.where(high > -low, high, low) / -zero).half()
    levels = (groups / scales.float()).nan_to_num_(0).round_().clamp_(-zero, zero - 1)
    return levels.to(torch.int8), scales


def rounded(weight: torch.Tensor, dtype: torch.dtype, quantization: str) -> QuantizedMatrix:
    """The same levels, for the kernels that take 8-bit activations."""
    bits, inputs = BITS[quantization], weight.shape[1]
    form = Form(bits, GROUP, zero=1 << bits - 1)

    def read(rows: torch.Tensor) -> Blocks:
        levels, scales = round_groups(weight[rows].to(dtype), bits)
        return Blocks(levels.flatten(1)[:, :inputs].view(torch.uint8) + form.zero, scales[..., 0])

    return QuantizedMatrix(quantization, form, torch.arange(len(weight)), inputs, read)
