"""AWQ, as AutoAWQ saves it for GEMM: for each input, the levels of eight outputs in a 32-bit word."""

from functools import partial

import torch

from draftwire.engine.weights.formats.stored_layer import SCALES, Grouped, StoredLayer, layers_with
from draftwire.engine.weights.quantized import QuantizedMatrix
from draftwire.engine.weights.settings import Settings
from draftwire.engine.weights.stored import Tensors


class Awq:
    def __init__(self, config: Settings) -> None:
        for key in ("version", "format"):
            if config.get(key, str, "gemm").lower() != "gemm":
                raise config.error(key, f"is '{config.get(key, str)}', and Draftwire reads only gemm")
        if config.size("bits", 4) != 4:
            raise config.error("bits", "must be 4")
        self._group_size = config.optional("group_size", int)

    def assemble(self, tensors: Tensors, model: str) -> None:
        for layer in layers_with("qweight", tensors, model):
            inputs, words = layer.claim("qweight", None, None)
            groups = layer.claim("scales", None, 8 * words)[0]
            layer.claim("qzeros", groups, words)
            layer.put(8 * words, inputs, partial(_read, layer, layer.span(inputs, groups, self._group_size)))


def _read(layer: StoredLayer, span: int) -> QuantizedMatrix:
    words, scales = layer.read("qweight", torch.int32), layer.read("scales", *SCALES).T
    zeros = _of_outputs(layer.read("qzeros", torch.int32), torch.arange(len(scales)))
    return Grouped("awq", 4, len(words), span, partial(_of_outputs, words), scales, zeros).matrix()


def _of_outputs(words: torch.Tensor, outputs: torch.Tensor) -> torch.Tensor:
    """[n, all outputs / 8] to [outputs, n]. A word has its even outputs first, and then its odd ones."""
    needed, places = (outputs // 8).unique(return_inverse=True)
    shifts = (outputs % 2 * 16 + outputs % 8 // 2 * 4).int()
    return (words.index_select(1, needed).T.contiguous()[places] >> shifts[:, None] & 15).to(torch.uint8)
