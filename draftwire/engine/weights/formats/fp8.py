"""E4M3 weights, with a scale for each block of them or for the whole matrix."""

from functools import partial

import torch

from draftwire.engine.weights.formats.stored_layer import (
    SCALES,
    Grouped,
    StoredLayer,
    drop_run_time_scales,
    for_each_row,
    layers_with,
)
from draftwire.engine.weights.quantized import QuantizedMatrix
from draftwire.engine.weights.settings import Settings
from draftwire.engine.weights.stored import Tensors


class Fp8:
    def __init__(self, config: Settings) -> None:
        self._block = config.ids("weight_block_size")

    def assemble(self, tensors: Tensors, model: str) -> None:
        drop_run_time_scales(tensors)
        for part in ("weight_scale_inv", "weight_scale"):  # despite its name, the first also multiplies
            for layer in layers_with(part, tensors, model):
                outputs, inputs = layer.claim("weight", None, None)
                height, span = layer.tile(part, outputs, inputs, self._block)
                layer.put(outputs, inputs, partial(_read, layer, part, height, span))


def _read(layer: StoredLayer, part: str, height: int, span: int) -> QuantizedMatrix:
    levels = layer.read("weight", torch.float8_e4m3fn).view(torch.uint8)
    scales = for_each_row(layer.read(part, *SCALES, torch.float8_e8m0fnu).float(), height, len(levels))
    return Grouped("fp8", 8, levels.shape[1], span, levels.__getitem__, scales, values="fp8").matrix()
