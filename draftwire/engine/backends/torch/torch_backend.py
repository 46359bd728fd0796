"""The torch backend: any device, and the reference for the native kernels. It has run only on the CPU."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch.nn import functional

from draftwire.engine.backends.torch.torch_cache import TorchCache
from draftwire.engine.backends.torch.torch_steps import Recorder, Steps, padded, recorded_shapes
from draftwire.engine.backends.torch.transfer import upload
from draftwire.engine.models.layers.ops import Attention, CacheShape, Embedding, Function, Layout, Norm, Program


@dataclass(frozen=True)
class TorchMatrix:
    weight: torch.Tensor
    bias: torch.Tensor | None = None
    gated: bool = False

    def rows(self, ids: Sequence[int]) -> torch.Tensor:
        return self.weight.index_select(0, upload(torch.tensor(ids), self.weight.device))


class Context(Protocol):
    """What a pass's queries attend to."""

    rotations: torch.Tensor  # [rows, head_size]

    def store(self, attention: Attention, keys: torch.Tensor, values: torch.Tensor) -> None:
        """Both are [rows, kv_heads, head_size]."""

    def attend(self, attention: Attention, queries: torch.Tensor) -> torch.Tensor:
        """[rows, heads, head_size], in and out."""


class TorchOps:
    def __init__(self, context: Context | None = None) -> None:
        self._context = context

    def linear(self, x: torch.Tensor, matrix: TorchMatrix, residual: torch.Tensor | None = None) -> torch.Tensor:
        x = functional.linear(x, matrix.weight, matrix.bias)
        if matrix.gated:
            gate, up = x.chunk(2, dim=-1)
            x = functional.silu(gate) * up
        return x if residual is None else x + residual

    def norm(self, x: torch.Tensor, norm: Norm) -> torch.Tensor:
        return functional.rms_norm(x.float(), x.shape[-1:], eps=norm.eps).to(x.dtype) * norm.weight

    def concat(self, left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
        return torch.cat([left, right], dim=-1)

    def store(self, qkv: torch.Tensor, attention: Attention) -> torch.Tensor:
        assert self._context
        heads = qkv.unflatten(-1, (-1, self._context.rotations.shape[-1]))
        keys, values = heads[:, attention.heads :].chunk(2, dim=1)
        self._context.store(attention, self._rotate(keys, attention.key_norm), values)
        return self._rotate(heads[:, : attention.heads], attention.query_norm).flatten(1)

    def attend(self, queries: torch.Tensor, attention: Attention) -> torch.Tensor:
        assert self._context
        return self._context.attend(attention, queries.unflatten(-1, (attention.heads, -1))).flatten(1)

    def _rotate(self, heads: torch.Tensor, norm: Norm | None) -> torch.Tensor:
        assert self._context
        cos, sin = self._context.rotations[:, None].chunk(2, dim=-1)
        first, second = (self.norm(heads, norm) if norm else heads).chunk(2, dim=-1)
        return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1).to(heads.dtype)


class TorchBackend:
    name = "torch"
    quantization = "none"

    def __init__(self, dtype: torch.dtype, device: str = "cpu", recorder: Recorder | None = None) -> None:
        self.dtype = dtype
        self.device = torch.device(device)
        self._recorder = recorder

    def matrix(self, weight: torch.Tensor, bias: torch.Tensor | None = None, *, gated: bool = False) -> TorchMatrix:
        bias = None if bias is None else self.activations(bias)
        return TorchMatrix(weight.to(self.device, self.dtype, copy=not weight.requires_grad), bias, gated)

    def embedding(self, weight: torch.Tensor) -> Embedding:
        return self.matrix(weight).rows

    def activations(self, values: torch.Tensor) -> torch.Tensor:
        return upload(values, self.device).to(self.dtype)

    def ops(self, context: Context | None = None) -> TorchOps:
        return TorchOps(context)

    def compile(self, function: Function) -> Program:
        steps = Steps(lambda context, inputs: function(self.ops(context), *inputs), self._recorder)

        def program(*inputs: torch.Tensor, layout: Layout | None = None) -> Sequence[torch.Tensor]:
            if layout:
                return steps.run(inputs, layout)
            # What needs no cache is a few operations, which a graph would not speed up.
            return [output[: len(inputs[0])] for output in function(self.ops(), *map(padded, inputs))]

        return program

    def warm_up_shapes(self, slots: int) -> Iterator[tuple[int, int]]:
        """The rows and extents to run before serving. The CPU has nothing to prepare."""
        if self._recorder or self.device.type != "cpu":
            yield from recorded_shapes(slots)

    def slot_bytes(self, shape: CacheShape) -> int:
        return 2 * shape.layers * shape.kv_heads * shape.head_size * self.dtype.itemsize

    def cache(self, shape: CacheShape, pages: int) -> TorchCache:
        return TorchCache(shape, pages, self.dtype, self.device)
