"""The static back end's KV cache, and attention over it in a form that a compiler can trace whole."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from draftwire.engine.backends.torch.torch_cache import Placement, unfused_attention
from draftwire.engine.models.layers.layout import PAGE, CacheShape, Layout
from draftwire.engine.models.layers.ops import Attention, Mask

Compiler = Callable[[Callable[..., Any]], Callable[..., Any]]
MaskKind = tuple[int, Mask]  # a window, and what a row sees within it

_MOVES = 16  # slots that one call copies


class StaticCache:
    def __init__(
        self, shape: CacheShape, pages: int, dtype: torch.dtype, device: torch.device, compiler: Compiler
    ) -> None:
        self.shape = shape
        self.device = device
        self.slots = pages * PAGE  # one more takes what padding writes
        size = self.slots + 1, shape.kv_heads, shape.head_size
        # Keys and values by turns. A graph updates a whole input in place, but would copy one to write a part of it.
        self.tensors = [torch.zeros(size, dtype=dtype, device=device) for _ in range(2 * shape.layers)]
        self._move = compiler(_move)
        self.copy([self.slots], [self.slots])  # which compiles it

    def copy(self, sources: Sequence[int], destinations: Sequence[int]) -> None:
        """A commit only moves nodes back along their path, so no call overwrites what a later one reads."""
        for start in range(0, len(sources) if self.tensors else 0, _MOVES):
            moves = torch.full((2, _MOVES), self.slots, dtype=torch.int32)
            own = torch.tensor([sources, destinations])[:, start : start + _MOVES]
            moves[:, : own.shape[1]] = own
            self._move(self.tensors, moves.to(self.device))


def _move(tensors: Sequence[torch.Tensor], moves: torch.Tensor) -> None:
    for tensor in tensors:
        tensor.index_put_((moves[1],), tensor.index_select(0, moves[0]))


@dataclass(frozen=True)
class StaticContext:
    """All that a pass needs of its layout, as tensors on the device."""

    cache: Sequence[torch.Tensor]
    rotations: torch.Tensor  # [rows, rotation_width]
    written: torch.Tensor  # [rows]
    masks: Mapping[MaskKind, torch.Tensor]  # [rows, extent] each

    @classmethod
    def of(
        cls, cache: StaticCache, layout: Layout, rows: int, extent: int, kinds: Sequence[MaskKind]
    ) -> "StaticContext":
        placement = Placement(layout.spans, rows, extent)
        positions = [*layout.positions, *[0] * (rows - len(layout.positions))]
        return cls(
            cache.tensors,
            torch.from_numpy(cache.shape.rotations(positions, layout.spans)).to(cache.device),
            torch.from_numpy(placement.written(cache.slots)).int().to(cache.device),
            {kind: torch.from_numpy(placement.visible(*kind)).to(cache.device) for kind in kinds},
        )

    def store(self, attention: Attention, keys: torch.Tensor, values: torch.Tensor) -> None:
        # One sequence's overflow must not reach the others, which read its slots with a weight of zero.
        for stored, new in zip(self._layer(attention), (keys, values), strict=True):
            stored.index_put_((self.written,), new.nan_to_num(0.0, 0.0, 0.0))

    def attend(self, attention: Attention, queries: torch.Tensor) -> torch.Tensor:
        visible = self.masks[attention.window, attention.mask]
        keys, values = (stored[: visible.shape[1]] for stored in self._layer(attention))
        bias = torch.where(visible, 0.0, torch.finfo(torch.float32).min)
        return unfused_attention(queries, keys, values, bias, attention)

    def _layer(self, attention: Attention) -> Sequence[torch.Tensor]:
        return self.cache[2 * attention.layer : 2 * attention.layer + 2]
