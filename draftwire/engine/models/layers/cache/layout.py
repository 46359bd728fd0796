"""Where the rows of one pass go in the cache."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np
import torch
from numpy.typing import NDArray

from draftwire.engine.models.layers.cache.plan import CachePlan, StatePlan
from draftwire.engine.models.layers.rope import Coordinates
from draftwire.tree import ROOT

Slots = NDArray[np.int64]  # [all the tables' groups, slots], each numbered as frame * PAGE + offset


class CacheStorage(Protocol):
    """A back end's memory for the paged entries."""

    plan: CachePlan

    def copy(self, sources: Slots, destinations: Slots) -> None:
        """A slot that is both a source and a destination is listed as a source first."""


@dataclass(slots=True)
class PageTable:
    """A sequence's pages in one of the plan's tables.

    A group's frame of a page is `frames[page * groups + group - dropped]`.
    """

    frames: Sequence[int]
    dropped: int = 0  # the frames of the pages behind the window, which must not be read


@dataclass(frozen=True)
class RecurrentState:
    """Of all a sequence's recurrent entries, in float32.

    The first `StatePlan.history` recent rows are the last that the states took in; the rest they have not. Of the
    former, an entry has only as many as its own history, at their end.
    """

    items: torch.Tensor  # [StatePlan.items]
    recent: torch.Tensor  # [rows, StatePlan.columns]

    @classmethod
    def at_start(cls, plan: StatePlan, device: torch.device) -> "RecurrentState":
        items = torch.zeros(plan.items, dtype=torch.float32, device=device)
        return cls(items, items.new_zeros(plan.history, plan.columns))


@dataclass(frozen=True)
class Recurrence:
    """One sequence's state in a pass.

    Its rows are the recent ones of `before`, and then the span's. The last of them are the span's branch, and the
    others form a chain, which the pass takes into the items of `after`; those may be `before`'s own. The recent
    rows of `after` get the chain's end and the whole branch, of which a later pass takes in what was committed.
    """

    before: RecurrentState
    after: RecurrentState
    stored: RecurrentState | None = None  # gets the state after the first `stored_at` rows
    stored_at: int = 0


@dataclass(slots=True)
class Span:
    """One sequence's rows in a pass. They fill consecutive slots of its pages."""

    rows: int
    first_slot: int
    trunk: int  # the slots below this are a chain, each at the position of its number
    parents: tuple[int, ...]  # of the slots from `trunk` up, counted from there; -1 is the trunk's last
    tables: Sequence[PageTable]
    recurrence: Recurrence | None = None
    short_rope: bool = False  # its sequence has LongRoPE's short factors
    trunk_tokens: Sequence[int] = ()
    branch_tokens: Sequence[int] = ()
    unread: int = 0  # its first rows, whose final states nobody reads
    embeddings: Sequence[tuple[int, torch.Tensor]] = ()  # as in `Segment`
    is_image: bool = False  # under `Mask.IMAGE_FULL` its rows see the whole trunk, which may go on past them
    coordinates: Coordinates | None = None  # which RoPE goes by in place of the positions

    @property
    def slots(self) -> int:
        """That its sequence has."""
        return max(self.first_slot + self.rows, self.trunk)

    def tokens_before(self, slot: int, count: int) -> list[int]:
        """Up to so many of those that lead to a slot, the nearest first."""
        tokens: list[int] = []
        if slot >= self.trunk:
            node, slot = self.parents[slot - self.trunk], self.trunk
            while node != ROOT and len(tokens) < count:
                tokens.append(self.branch_tokens[node])
                node = self.parents[node]
        return [*tokens, *reversed(self.trunk_tokens[max(slot - count + len(tokens), 0) : slot])]


@dataclass(frozen=True)
class Layout:
    cache: CacheStorage
    spans: Sequence[Span]
    positions: Sequence[int]

    def rotations(self, padding: int = 0) -> NDArray[np.float32]:
        """[rows + padding, Ropes.width]."""
        ropes, short_rows = self.cache.plan.spec.ropes, []
        if ropes.short_context:
            short_rows = np.flatnonzero([span.short_rope for span in self.spans for _ in range(span.rows)]).tolist()
        rotations, row = ropes.rotations([*self.positions, *[0] * padding], short_rows), 0
        for span in self.spans:
            if span.coordinates is not None:
                own = slice(row, row + span.rows)
                rotations[own] = ropes.on_axes(self.positions[own], span.coordinates)
            row += span.rows
        return rotations

    @property
    def has_image(self) -> bool:
        """Such a pass is rare, or has a cache of its own, so it is not worth recording as a graph."""
        return any(span.is_image for span in self.spans)

    def embeddings(self) -> Iterator[tuple[int, torch.Tensor]]:
        """Those of images, each with the first row of the pass that it is for."""
        first = 0
        for span in self.spans:
            for row, values in span.embeddings:
                yield first + row, values
            first += span.rows

    def without_unread(self) -> "Layout":
        """Of the other rows, for layers that write to no cache."""
        spans, positions, end = [], list[int](), 0
        for span in self.spans:
            end += span.rows
            if rows := span.rows - span.unread:
                spans.append(replace(span, rows=rows, first_slot=span.first_slot + span.unread, unread=0))
                positions += self.positions[end - rows : end]
        return Layout(self.cache, spans, positions)

    def earlier_tokens(self, count: int) -> list[list[int]]:
        """For each row, `Span.tokens_before`."""
        return [span.tokens_before(span.first_slot + row, count) for span in self.spans for row in range(span.rows)]
