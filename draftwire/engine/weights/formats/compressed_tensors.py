"""compressed-tensors, as LLM Compressor saves it: packed integers, whole bytes, FP8 or NVFP4."""

from functools import partial

import torch

from draftwire.engine.weights.formats.bits import unpacked
from draftwire.engine.weights.formats.nvfp4 import put_nvfp4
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

_KIND = "compressed-tensors"
_LAYOUTS = (
    "pack-quantized",
    "int-quantized",
    "float-quantized",
    "naive-quantized",
    "nvfp4-pack-quantized",
    "mixed-precision",
)


class CompressedTensors:
    def __init__(self, config: Settings) -> None:
        if config.section("transform_config").values:
            raise config.error("transform_config", "rotates the activations, which Draftwire does not do")
        sparsity = config.section("sparsity_config")
        if sparsity.get("format", str, "dense") != "dense":
            raise sparsity.error("format", "stores the weights sparsely, which Draftwire does not read")
        self._group_size: int | None = None
        self._block: list[int] = []
        groups = config.section("config_groups")
        for scheme in (config, *map(groups.section, groups.values)):
            layout, weights = scheme.get("format", str, _LAYOUTS[0]), scheme.section("weights")
            if layout not in _LAYOUTS:
                raise scheme.error("format", f"is '{layout}', and Draftwire reads only {', '.join(_LAYOUTS)}")
            if weights.get("type", str, "int") == "float" and not weights.get("symmetric", bool, True):
                raise weights.error("symmetric", "is false, and Draftwire reads zero points only for integers")
            # The shapes say the rest, layer by layer.
            self._group_size = weights.optional("group_size", int) or self._group_size
            self._block = weights.ids("block_structure") or self._block

    def assemble(self, tensors: Tensors, model: str) -> None:
        drop_run_time_scales(tensors)
        for layer in layers_with("weight_global_scale", tensors, model):
            put_nvfp4(layer, levels="weight_packed", global_scale="weight_global_scale", inverted=True)
        for layer in layers_with("weight_scale", tensors, model):
            if "weight_packed" in layer:
                outputs, words = layer.claim("weight_packed", None, None)
                layer.claim("weight_shape", 2)
                inputs = int(layer.read("weight_shape", torch.int32, torch.int64)[1])
                bits = words * 32 // max(inputs, 1)
                if not 1 <= bits <= 8:
                    raise layer.error(f"has {words} words for each row, which cannot hold {inputs} weights")
            else:
                bits, (outputs, inputs) = 8, layer.claim("weight", None, None)
            height, span = layer.tile("weight_scale", outputs, inputs, self._block, self._group_size)
            if "weight_zero_point" in layer:
                layer.claim("weight_zero_point")
            if "weight_g_idx" in layer:
                layer.claim("weight_g_idx", inputs)
            layer.put(outputs, inputs, partial(_read, layer, bits, inputs, height, span))


def _read(layer: StoredLayer, bits: int, inputs: int, height: int, span: int) -> QuantizedMatrix:
    packed = "weight_packed" in layer
    stored = (
        layer.read("weight_packed", torch.int32) if packed else layer.read("weight", torch.int8, torch.float8_e4m3fn)
    )
    scales = layer.read("weight_scale", *SCALES)
    order = layer.order("weight_g_idx", span) if "weight_g_idx" in layer else None
    grouped = partial(Grouped, _KIND, bits, inputs, span, scales=for_each_row(scales, height, len(stored)), order=order)
    if stored.is_floating_point():
        return grouped(stored.view(torch.uint8).__getitem__, values="fp8").matrix()

    def levels(rows: torch.Tensor) -> torch.Tensor:
        return unpacked(stored[rows], bits) if packed else _unsigned(stored[rows])

    if "weight_zero_point" not in layer:
        return grouped(levels, zeros=1 << bits - 1).matrix()
    return grouped(levels, zeros=for_each_row(_zeros(layer, bits, scales), height, len(stored))).matrix()


def _zeros(layer: StoredLayer, bits: int, scales: torch.Tensor) -> torch.Tensor:
    """Shifted as the levels are. They are packed down their columns, or else signed bytes."""
    zeros = layer.read("weight_zero_point", torch.int32, torch.int8)
    if zeros.dtype == torch.int32 and zeros.dim() == scales.dim() == 2:
        zeros = unpacked(zeros.T, bits).T[: len(scales)]
    else:
        zeros = (zeros.int() + (1 << bits - 1)).to(torch.uint8)
    if zeros.numel() != scales.numel():
        raise layer.error(f"has {zeros.numel()} zero points for {scales.numel()} scales")
    return zeros.reshape(scales.shape)


def _unsigned(signed: torch.Tensor) -> torch.Tensor:
    return signed.view(torch.uint8) ^ 128
