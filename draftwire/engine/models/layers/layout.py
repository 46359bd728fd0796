"""What a model remembers of a sequence, and where the rows of one pass go in that."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from numpy.typing import NDArray

from draftwire.engine.models.layers.rope import LongRope, Rope

PAGE = 16  # slots in a page of the KV cache


def pages_for(slots: int) -> int:
    return -(-slots // PAGE)


@dataclass(frozen=True)
class RecurrentShape:
    """Of the layers that have linear attention."""

    layers: int
    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    taps: int  # of the convolution

    @property
    def channels(self) -> int:
        """Queries, keys and values."""
        return 2 * self.key_heads * self.key_size + self.value_heads * self.value_size

    @property
    def inputs(self) -> int:
        """The channels, then each value head's strength, then each one's decay."""
        return self.channels + 2 * self.value_heads

    @property
    def matrices(self) -> tuple[int, int, int, int]:
        """Their values are padded to whole vectors."""
        return self.layers, self.value_heads, self.key_size, pages_for(self.value_size) * PAGE


@dataclass(frozen=True)
class RecurrentState:
    """Float32. The first `taps - 1` recent rows are the last that the matrices took in; the rest they have not."""

    matrices: torch.Tensor  # RecurrentShape.matrices
    recent: torch.Tensor  # [rows, layers, inputs]


@dataclass(frozen=True)
class Recurrence:
    """One sequence's state in a pass.

    Its rows are the recent ones of `before`, and then the span's. The last of them are the span's branch, and the
    others form a chain, which the pass takes into the matrices of `after`; those may be `before`'s own. The recent
    rows of `after` get the chain's end and the whole branch, of which a later pass takes in what was committed.
    """

    before: RecurrentState
    after: RecurrentState
    stored: RecurrentState | None = None  # gets the state after the first `stored_at` rows
    stored_at: int = 0


@dataclass(frozen=True)
class CacheShape:
    layers: int
    kv_heads: int
    head_size: int
    rope: Rope
    other_ropes: tuple[Rope, ...] = ()
    recurrent: RecurrentShape | None = None

    @property
    def rotation_width(self) -> int:
        return self.rotation_columns(len(self.other_ropes)).stop

    def rotation_columns(self, index: int) -> range:
        """Where one RoPE is in `rotations`. 0 is `rope`, and the others follow."""
        widths = [2 * len(each.frequencies) for each in (self.rope, *self.other_ropes)]
        return range(sum(widths[:index]), sum(widths[: index + 1]))

    def rotations(self, positions: Sequence[int], spans: Sequence["Span"] = ()) -> NDArray[np.float32]:
        """[positions, rotation_width]. The first positions are those of the spans' rows."""
        parts = [each.rotations(positions) for each in (self.rope, *self.other_ropes)]
        if isinstance(self.rope, LongRope):
            rows = np.flatnonzero([span.short_rope for span in spans for _ in range(span.rows)]).tolist()
            parts[0][rows] = self.rope.short.rotations([positions[row] for row in rows])
        return np.concatenate(parts, axis=1)


@dataclass(slots=True)
class Span:
    """One sequence's rows in a pass. They fill consecutive slots of its pages."""

    rows: int
    first_slot: int
    trunk: int  # the slots below this are a chain, each at the position of its number
    parents: tuple[int, ...]  # of the slots from `trunk` up, counted from there; -1 is the trunk's last
    pages: Sequence[int]
    recurrence: Recurrence | None = None
    short_rope: bool = False  # its sequence has LongRoPE's short factors


@dataclass(frozen=True)
class Layout:
    """Where a pass's rows go in the KV cache."""

    cache: "CacheStorage"
    spans: Sequence[Span]
    positions: Sequence[int]


class CacheStorage(Protocol):
    def copy(self, sources: Sequence[int], destinations: Sequence[int]) -> None:
        """Copy slots in every layer. A slot is numbered across pages: page * PAGE + offset.

        A slot that is both a source and a destination is listed as a source first.
        """
