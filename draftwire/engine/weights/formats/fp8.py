"""E4M3 weights, with a scale for each block of them or for the whole matrix."""

from functools import partial
from itertools import product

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

_STACKS = {".experts.gate_up_proj": ("gate_proj", "up_proj"), ".experts.down_proj": ("down_proj",)}


class Fp8:
    def __init__(self, config: Settings) -> None:
        self._block = config.ids("weight_block_size")

    def assemble(self, tensors: Tensors, model: str) -> None:
        drop_run_time_scales(tensors)
        _unstack_experts(tensors)
        for part in ("weight_scale_inv", "weight_scale"):  # despite its name, the first also multiplies
            for layer in layers_with(part, tensors, model):
                outputs, inputs = layer.claim("weight", None, None)
                height, span = layer.tile(part, outputs, inputs, self._block)
                layer.put(outputs, inputs, partial(_read, layer, part, height, span))


def _unstack_experts(tensors: Tensors) -> None:
    """Mistral Small 4 has a layer's experts in two tensors. gpt-oss's, which have biases, lie otherwise."""
    for name in [name for name in tensors if name.endswith(tuple(_STACKS))]:
        experts, _, kind = name.rpartition(".")
        if f"{name}_scale_inv" not in tensors or f"{name}_bias" in tensors:
            continue
        modules = _STACKS[f".experts.{kind}"]
        for part, stack in {"weight": tensors.pop(name), "weight_scale_inv": tensors.pop(f"{name}_scale_inv")}.items():
            for expert, (half, module) in product(range(stack.shape[0]), enumerate(modules)):
                view = partial(_part_of, expert=expert, half=half, halves=len(modules))
                tensors[f"{experts}.{expert}.{module}.{part}"] = stack.viewed(view)


def _part_of(stack: torch.Tensor, expert: int, half: int, halves: int) -> torch.Tensor:
    """One scale for a whole expert serves both its halves."""
    own = stack[expert]
    return own if own.numel() == 1 else own.tensor_split(halves)[half]


def _read(layer: StoredLayer, part: str, height: int, span: int) -> QuantizedMatrix:
    levels = layer.read("weight", torch.float8_e4m3fn).view(torch.uint8)
    scales = for_each_row(layer.read(part, *SCALES, torch.float8_e8m0fnu).float(), height, len(levels))
    return Grouped("fp8", 8, levels.shape[1], span, levels.__getitem__, scales, values="fp8").matrix()
