"""The static back end's KV cache, and attention over it in a form that a compiler can trace whole."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from draftwire.engine.backends.torch.torch_cache import Placement, keys_and_values, unfused_attention
from draftwire.engine.models.layers.cache.layout import Layout, Slots
from draftwire.engine.models.layers.cache.plan import PAGE, CachePlan
from draftwire.engine.models.layers.ops import Attention, Mask

Compiler = Callable[[Callable[..., Any]], Callable[..., Any]]
MaskKind = tuple[int, Mask]  # a window, and what a row sees within it

_MOVES = 16  # slots that one call copies


class StaticCache:
    def __init__(
        self, plan: CachePlan, frames: int, dtype: torch.dtype, device: torch.device, compiler: Compiler
    ) -> None:
        self.plan = plan
        self.device = device
        self.slots = frames * PAGE  # one more takes what padding writes
        # A graph updates a whole input in place, but would copy one to write a part of it.
        self.entries = {
            name: torch.zeros(self.slots + 1, entry.vectors, entry.size, dtype=dtype, device=device)
            for name, entry in plan.spec.paged.items()
        }
        self._move = compiler(_move)
        self.copy(*np.full((2, 1, 1), self.slots))  # which compiles it

    def copy(self, sources: Slots, destinations: Slots) -> None:
        """A commit only moves nodes back along their path, so no call overwrites what a later one reads."""
        for start in range(0, len(sources[0]) if self.entries else 0, _MOVES):
            moves = torch.full((2, _MOVES), self.slots, dtype=torch.int32)
            own = torch.from_numpy(np.concatenate([sources, destinations]))[:, start : start + _MOVES]
            moves[:, : own.shape[1]] = own
            self._move(list(self.entries.values()), moves.to(self.device))


def _move(tensors: Sequence[torch.Tensor], moves: torch.Tensor) -> None:
    for tensor in tensors:
        tensor.index_put_((moves[1],), tensor.index_select(0, moves[0]))


@dataclass(frozen=True)
class StaticContext:
    """All that a pass needs of its layout, as tensors on the device."""

    entries: Mapping[str, torch.Tensor]  # [slots, vectors, size] each
    rotations: torch.Tensor  # [rows, rotation_width]
    written: torch.Tensor  # [rows]
    masks: Mapping[MaskKind, torch.Tensor]  # [rows, extent] each

    @classmethod
    def of(
        cls, cache: StaticCache, layout: Layout, rows: int, extent: int, kinds: Sequence[MaskKind]
    ) -> "StaticContext":
        placement = Placement(layout.spans, rows, extent)
        return cls(
            cache.entries,
            torch.from_numpy(layout.rotations(padding=rows - len(layout.positions))).to(cache.device),
            torch.from_numpy(placement.written(cache.slots)).int().to(cache.device),
            {kind: torch.from_numpy(placement.visible(*kind)).to(cache.device) for kind in kinds},
        )

    def store(self, attention: Attention, vectors: torch.Tensor) -> None:
        # One sequence's overflow must not reach the others, which read its slots with a weight of zero.
        self.entries[attention.cache.name].index_put_((self.written,), vectors.nan_to_num(0.0, 0.0, 0.0))

    def attend(self, attention: Attention, queries: torch.Tensor) -> torch.Tensor:
        visible = self.masks[attention.window, attention.mask]
        keys, values = keys_and_values(attention, self.entries[attention.cache.name][: visible.shape[1]])
        bias = torch.where(visible, 0.0, torch.finfo(torch.float32).min)
        return unfused_attention(queries, keys, values, bias, attention)
