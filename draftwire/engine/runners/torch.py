"""The plain torch backend: the reference for the kernels, and the way to run without them."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Protocol

import numpy as np
import torch
from torch.nn import functional

from draftwire.engine.ops import Attention, CacheShape, Embedding, Function, Layout, Mask, Norm, Program, Span
from draftwire.engine.pages import PAGE
from draftwire.tree import ROOT


@dataclass(frozen=True)
class TorchMatrix:
    weight: torch.Tensor
    bias: torch.Tensor | None = None
    gated: bool = False

    def rows(self, ids: Sequence[int]) -> torch.Tensor:
        return self.weight[list(ids)]


class TorchCache:
    def __init__(self, shape: CacheShape, pages: int, dtype: torch.dtype, device: torch.device) -> None:
        self.shape = shape
        size = (shape.layers, 2, pages * PAGE, shape.kv_heads, shape.head_size)
        self.items = torch.empty(size, dtype=dtype, device=device)

    def copy(self, sources: Sequence[int], destinations: Sequence[int]) -> None:
        self.items[:, :, list(destinations)] = self.items[:, :, list(sources)]


class Context(Protocol):
    """What a pass's queries attend to."""

    rotations: torch.Tensor  # [rows, head_size]

    def store(self, attention: Attention, keys: torch.Tensor, values: torch.Tensor) -> None:
        """Both are [rows, kv_heads, head_size]."""

    def attend(self, attention: Attention, queries: torch.Tensor) -> torch.Tensor:
        """[rows, heads, head_size], in and out."""


class PagedContext:
    def __init__(self, layout: Layout) -> None:
        assert isinstance(layout.cache, TorchCache)
        self._items = layout.cache.items
        self._spans = layout.spans
        device = self._items.device
        self.rotations = torch.from_numpy(layout.cache.shape.rope.rotations(layout.positions)).to(device)
        self._slots = [_slots(span).to(device) for span in layout.spans]
        self._written = torch.cat([slots[-span.rows :] for span, slots in zip(self._spans, self._slots, strict=True)])
        self._masks: dict[tuple[int, Mask], list[torch.Tensor]] = {}

    def store(self, attention: Attention, keys: torch.Tensor, values: torch.Tensor) -> None:
        self._items[attention.layer, 0, self._written] = keys
        self._items[attention.layer, 1, self._written] = values

    def attend(self, attention: Attention, queries: torch.Tensor) -> torch.Tensor:
        if (kind := (attention.window, attention.mask)) not in self._masks:
            self._masks[kind] = [_visible(span, *kind).to(queries.device) for span in self._spans]
        ends = accumulate(span.rows for span in self._spans)
        keys, values = self._items[attention.layer]
        return torch.cat([
            masked_attention(queries[end - len(mask) : end], keys[slots], values[slots], mask)
            for end, slots, mask in zip(ends, self._slots, self._masks[kind], strict=True)
        ])  # fmt: skip


def masked_attention(
    queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, mask: torch.Tensor
) -> torch.Tensor:
    """Queries are [rows, heads, head_size], keys and values [slots, kv_heads, head_size], the mask [rows, slots]."""
    q, k, v = (part.transpose(0, 1)[None] for part in (queries, keys, values))
    return functional.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)[0].transpose(0, 1)


def _slots(span: Span) -> torch.Tensor:
    return (torch.tensor(span.pages)[:, None] * PAGE + torch.arange(PAGE)).flatten()[: span.first_slot + span.rows]


def _visible(span: Span, window: int, mask: Mask) -> torch.Tensor:
    """[rows, slots]: what each row sees."""
    slots = np.arange(span.first_slot + span.rows)
    positions = slots.copy()
    ancestors = np.eye(len(span.parents), dtype=bool)
    for node, parent in enumerate(span.parents):
        positions[span.trunk + node] = span.trunk if parent == ROOT else positions[span.trunk + parent] + 1
        if parent != ROOT:
            ancestors[node] |= ancestors[parent]
    visible = slots <= slots[span.first_slot :, None]
    if nodes := min(span.rows, len(span.parents)):
        visible[-nodes:, span.trunk :] = True if mask is Mask.BLOCK_FULL else ancestors[-nodes:]
    if window:
        visible &= positions >= (positions[span.first_slot :, None] + 1 if mask is Mask.CAUSAL else span.trunk) - window
    return torch.from_numpy(visible)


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

    def __init__(self, dtype: torch.dtype, device: str = "cpu") -> None:
        self.dtype = dtype
        self.device = torch.device(device)

    def matrix(self, weight: torch.Tensor, bias: torch.Tensor | None = None, *, gated: bool = False) -> TorchMatrix:
        bias = None if bias is None else self.activations(bias)
        return TorchMatrix(weight.to(self.device, self.dtype, copy=not weight.requires_grad), bias, gated)

    def embedding(self, weight: torch.Tensor) -> Embedding:
        return self.matrix(weight).rows

    def activations(self, values: torch.Tensor) -> torch.Tensor:
        return values.to(self.device, self.dtype)

    def compile(self, function: Function) -> Program:
        def program(*inputs: torch.Tensor, layout: Layout | None = None) -> Sequence[torch.Tensor]:
            return function(TorchOps(PagedContext(layout) if layout else None), *inputs)

        return program

    def slot_bytes(self, shape: CacheShape) -> int:
        return 2 * shape.layers * shape.kv_heads * shape.head_size * self.dtype.itemsize

    def cache(self, shape: CacheShape, pages: int) -> TorchCache:
        return TorchCache(shape, pages, self.dtype, self.device)
