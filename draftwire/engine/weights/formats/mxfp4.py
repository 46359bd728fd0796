"""gpt-oss's experts: FP4 weights with a power of two for each 32, all of a layer's experts in one tensor."""

from collections.abc import Callable
from functools import partial
from operator import itemgetter

import torch

from draftwire.engine.weights.formats.bits import halved_powers, unpacked
from draftwire.engine.weights.quantized import Blocks, Form, QuantizedMatrix, dense
from draftwire.engine.weights.settings import Settings
from draftwire.engine.weights.stored import Stored, StoredMatrix, Tensors, digest_of
from draftwire.errors import ConfigError

_FORM = Form(4, 32, values="fp4")
_STACKS = {
    "gate_up_proj": {"gate_proj": slice(0, None, 2), "up_proj": slice(1, None, 2)},
    "down_proj": {"down_proj": slice(None)},
}


class Mxfp4:
    def __init__(self, config: Settings) -> None:
        """The tensors say all there is to say."""

    def assemble(self, tensors: Tensors, model: str) -> None:
        for name in [name for name in tensors if name.endswith(tuple(f".{stack}_blocks" for stack in _STACKS))]:
            parent, _, stack = name.removesuffix("_blocks").rpartition(".")
            blocks, scales = tensors.pop(name), tensors.pop(f"{parent}.{stack}_scales", None)
            if not scales or len(scales.shape) != 3 or blocks.shape != (*scales.shape, 16):
                raise ConfigError(f"{model}: {name} needs a {stack}_scales with one scale for each 16 of its bytes")
            experts, outputs, groups = scales.shape
            for expert in range(experts):
                parts = partial(_of_expert, f"{model}: {name}", blocks, scales, expert)
                whole = StoredMatrix((outputs, 32 * groups), partial(_matrix, parts), partial(_digest, parts))
                for part, rows in _STACKS[stack].items():
                    tensors[f"{parent}.{expert}.{part}.weight"] = whole.viewed(itemgetter(rows))


def _of_expert(name: str, blocks: Stored, scales: Stored, expert: int) -> list[torch.Tensor]:
    parts = [dense(stack.read())[expert] for stack in (blocks, scales)]
    if any(part.dtype != torch.uint8 for part in parts):
        raise ConfigError(f"{name} and its scales must be bytes")
    return parts


def _matrix(parts: Callable[[], list[torch.Tensor]]) -> QuantizedMatrix:
    blocks, scales = parts()

    def read(rows: torch.Tensor) -> Blocks:
        return Blocks(unpacked(blocks[rows].flatten(1), 4), halved_powers(scales[rows].numpy()))

    return QuantizedMatrix("MXFP4", _FORM, torch.arange(len(blocks)), 32 * scales.shape[1], read)


def _digest(parts: Callable[[], list[torch.Tensor]]) -> bytes:
    return b"".join(map(digest_of, parts()))
