"""NVFP4: two FP4 weights to a byte, an E4M3 scale for each 16 of them, and one more scale for the whole matrix."""

from math import prod

import torch

from draftwire.engine.weights.formats.bits import unpacked
from draftwire.engine.weights.formats.stored_layer import SCALES, StoredLayer
from draftwire.engine.weights.quantized import NVFP4, Blocks, QuantizedMatrix


def put_nvfp4(layer: StoredLayer, *, levels: str, global_scale: str, inverted: bool = False) -> None:
    """Formats differ in the names of these two tensors, and in whether they store the global scale or its inverse."""
    outputs, groups = layer.claim("weight_scale", None, None)
    inputs = groups * NVFP4.group
    layer.claim(levels, outputs, inputs // 2)
    if (count := prod(layer.claim(global_scale))) != 1:
        raise layer.error(f"has {count} numbers in its {global_scale}, where NVFP4 has one")

    def matrix() -> QuantizedMatrix:
        packed = layer.read(levels, torch.uint8)
        multipliers = layer.read("weight_scale", torch.float8_e4m3fn).view(torch.int8)
        stored = layer.read(global_scale, *SCALES).float().reshape(1, 1)
        scale = (1 / stored if inverted else stored) / 2  # FP4_VALUES are doubled

        def read(rows: torch.Tensor) -> Blocks:
            return Blocks(unpacked(packed[rows], NVFP4.bits), scale.repeat(len(rows), 1), multipliers[rows])

        return QuantizedMatrix("NVFP4", NVFP4, torch.arange(outputs), inputs, read)

    layer.put(outputs, inputs, matrix)
