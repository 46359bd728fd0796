"""GPTQ, as AutoGPTQ and GPTQModel save it: each output's levels packed down a column of 32-bit words."""

from functools import partial

import torch

from draftwire.engine.weights.formats.bits import unpacked
from draftwire.engine.weights.formats.stored_layer import SCALES, Grouped, StoredLayer, layers_with
from draftwire.engine.weights.quantized import QuantizedMatrix
from draftwire.engine.weights.settings import Settings
from draftwire.engine.weights.stored import Tensors

_BITS = (2, 3, 4, 8)
_ZERO_OFFSETS = {"gptq": 1, "gptq_v2": 0}  # the first version stores each zero point less one


class Gptq:
    def __init__(self, config: Settings) -> None:
        key = "checkpoint_format" if "checkpoint_format" in config else "format"
        layout = "marlin" if config.get("is_marlin_format", bool, False) else config.get(key, str, "gptq").lower()
        if layout not in _ZERO_OFFSETS:
            raise config.error(key, f"is '{layout}', and Draftwire reads only {' and '.join(_ZERO_OFFSETS)}")
        self._zero_offset = _ZERO_OFFSETS[layout]
        self._group_size = config.optional("group_size", int)

    def assemble(self, tensors: Tensors, model: str) -> None:
        for layer in layers_with("qweight", tensors, model):
            words, outputs = layer.claim("qweight", None, None)
            groups = layer.claim("scales", None, outputs)[0]
            bits = layer.claim("qzeros", groups, None)[1] * 32 // outputs  # each layer may have its own
            if bits not in _BITS:
                raise layer.error(f"has {bits} bits for each weight, and not one of {', '.join(map(str, _BITS))}")
            inputs = words * 32 // bits
            if "g_idx" in layer:
                layer.claim("g_idx", inputs)
            span = layer.span(inputs, groups, self._group_size)
            layer.put(outputs, inputs, partial(self._read, layer, bits, inputs, span))

    def _read(self, layer: StoredLayer, bits: int, inputs: int, span: int) -> QuantizedMatrix:
        words, scales = layer.read("qweight", torch.int32), layer.read("scales", *SCALES).T
        zeros = unpacked(layer.read("qzeros", torch.int32), bits).T + self._zero_offset & (1 << bits) - 1
        order = layer.order("g_idx", span) if "g_idx" in layer else None

        def levels(rows: torch.Tensor) -> torch.Tensor:
            return unpacked(words.index_select(1, rows).T, bits)

        return Grouped("gptq", bits, inputs, span, levels, scales, zeros, order).matrix()
