"""What the safetensors formats share: a linear layer is several tensors, and its weights share scales in groups."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import torch

from draftwire.engine.weights.names import LEFT_IN_FILES
from draftwire.engine.weights.quantized import Blocks, Form, QuantizedMatrix
from draftwire.engine.weights.stored import StoredMatrix, StoredTensor, Tensors, digest_of
from draftwire.errors import ConfigError

Levels = Callable[[torch.Tensor], torch.Tensor]  # from [rows] of indices to [rows, inputs] of uint8

SCALES = (torch.float16, torch.bfloat16, torch.float32)

# For activations and the KV cache, which Draftwire does not quantize as a checkpoint says.
_RUN_TIME_SCALES = (
    ".input_scale",
    ".input_global_scale",
    ".input_zero_point",
    ".output_scale",
    ".activation_scale",
    "_proj_activation_scale",
    ".q_scale",
    ".k_scale",
    ".v_scale",
    ".kv_scale",
    ".k_proj.k_bias",
    ".v_proj.v_bias",
)


class StoredLayer:
    """Claims one layer's tensors from a checkpoint, and puts a matrix in their place."""

    def __init__(self, tensors: Tensors, name: str, model: str) -> None:
        self.name = name
        self._tensors = tensors
        self._model = model
        self._parts: dict[str, StoredTensor] = {}

    def __contains__(self, part: str) -> bool:
        return part in self._parts or f"{self.name}.{part}" in self._tensors

    def error(self, problem: str) -> ConfigError:
        return ConfigError(f"{self._model}: {self.name} {problem}")

    def claim(self, part: str, *shape: int | None) -> tuple[int, ...]:
        """Returns its shape, which must be the one given, if any. None stands for any size."""
        if part not in self._parts:
            tensor = self._tensors.pop(f"{self.name}.{part}", None)
            if not isinstance(tensor, StoredTensor):
                raise self.error(f"lacks the tensor {part}")
            self._parts[part] = tensor
        found = self._parts[part].shape
        fits = len(found) == len(shape) and all(size in (None, own) for size, own in zip(shape, found, strict=True))
        if not all(found) or (shape and not fits):
            raise self.error(f"has a {part} of shape {list(found)}, which does not fit its other tensors")
        return found

    def read(self, part: str, *dtypes: torch.dtype) -> torch.Tensor:
        tensor = self._parts[part].read()
        if tensor.dtype not in dtypes:
            raise self.error(f"has a {part} in {tensor.dtype}, which Draftwire does not read")
        return tensor

    def put(self, outputs: int, inputs: int, read: Callable[[], QuantizedMatrix]) -> None:
        def digest() -> bytes:
            return b"".join(digest_of(part.read()) for _, part in sorted(self._parts.items()))

        self._tensors[f"{self.name}.weight"] = StoredMatrix((outputs, inputs), read, digest)

    def span(self, inputs: int, groups: int, declared: int | None) -> int:
        """The inputs that share a scale. A layer may differ from the config, but then its groups are all whole."""
        if groups == 1:
            return inputs
        span = declared if declared and -(-inputs // declared) == groups else inputs // groups
        if not span or span % 16 or -(-inputs // span) != groups:
            raise self.error(f"has {groups} scales for {inputs} inputs; a group must be a multiple of 16 inputs")
        return span

    def tile(
        self, part: str, outputs: int, inputs: int, block: Sequence[int], group_size: int | None = None
    ) -> tuple[int, int]:
        """The rows and the inputs that share each scale in `part`: all, one row, a group in a row, or a block."""
        down, across = (*self.claim(part), 1, 1)[:2]
        if len(self.claim(part)) <= 2 and (down == outputs or down == across == 1):
            return outputs // down, self.span(inputs, across, group_size)
        if len(block) != 2 or not all(block):
            raise self.error(f"has a {part} of shape {list(self.claim(part))}, and the config has no block size")
        self.claim(part, -(-outputs // block[0]), -(-inputs // block[1]))
        return block[0], self.span(inputs, across, block[1])

    def order(self, part: str, span: int) -> torch.Tensor | None:
        """From a tensor with each input's group: the inputs sorted by group, unless they already are."""
        groups, order = self.read(part, torch.int32, torch.int64).long().sort(stable=True)
        inputs = torch.arange(len(order))
        never_set = bool((groups == -1).all())  # as compressed-tensors begins it
        if not (never_set or torch.equal(groups, inputs // span)):
            raise self.error(f"has a {part} that does not put {span} inputs in each group")
        return None if torch.equal(order, inputs) else order


def layers_with(part: str, tensors: Tensors, model: str) -> Iterator[StoredLayer]:
    """A table that is left in its files is no layer: whatever reads it applies its scale."""
    for name in [name for name in tensors if name.endswith(f".{part}") and LEFT_IN_FILES not in name]:
        yield StoredLayer(tensors, name.removesuffix(f".{part}"), model)


def drop_run_time_scales(tensors: Tensors) -> None:
    for name in [name for name in tensors if name.endswith(_RUN_TIME_SCALES)]:
        del tensors[name]


def for_each_row(tiles: torch.Tensor, height: int, outputs: int) -> torch.Tensor:
    """From a number for each tile that is this many rows high, to [outputs, spans]."""
    return tiles.reshape(-(-outputs // height), -1)[torch.arange(outputs) // height]


@dataclass(frozen=True)
class Grouped:
    """weight = (value(level) - zero) * scale"""

    kind: str
    bits: int
    inputs: int
    span: int
    levels: Levels
    scales: torch.Tensor  # [outputs, spans]
    zeros: torch.Tensor | int = 0  # [outputs, spans], uint8
    order: torch.Tensor | None = None
    values: Literal["integer", "fp8"] = "integer"

    def matrix(self) -> QuantizedMatrix:
        # An FP8 matrix may have one scale, which fits a narrower type by chance. Its other half's would then differ.
        scales = self.scales if self.values == "fp8" else _narrowest(self.scales)
        zeros = torch.as_tensor(self.zeros)
        constant = bool(zeros.min() == zeros.max())
        group: Literal[16, 32] = 16 if self.span % 32 and self.span < self.inputs else 32
        form = Form(self.bits, self.span, int(zeros.max()) if constant else 0, self.values, group)
        columns = slice(self.inputs) if self.order is None else self.order
        span_of_group = torch.arange(0, self.inputs, group) // self.span

        def read(rows: torch.Tensor) -> Blocks:
            levels, own = self.levels(rows)[:, columns].contiguous(), scales[rows]
            if constant:
                return Blocks(levels, own)
            return Blocks(levels, own, offsets=own, minimums=zeros[rows].index_select(1, span_of_group))

        return QuantizedMatrix(self.kind, form, torch.arange(len(scales)), self.inputs, read, self.order)


def _narrowest(scales: torch.Tensor) -> torch.Tensor:
    choices = SCALES if scales.dtype == torch.float32 else ()
    return next((each for each in map(scales.to, choices) if torch.equal(each.float(), scales)), scales).contiguous()
