"""A pass's layout in device buffers. They are refilled in place, so that a recorded graph sees each new one."""

from array import array
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import ArrayLike

from draftwire.engine.backends.triton.columns import BLOCK_COLUMNS, RECURRENCE_COLUMNS, ROW_COLUMNS
from draftwire.engine.backends.triton.triton_cache import TritonCache
from draftwire.engine.models.layers.layout import PAGE, Layout, RecurrentState, Span, pages_for
from draftwire.tree import ROOT

WAVE = 512  # rows that attend in one launch; no block has rows of two

_BRANCHING_MEMBERS = 8  # of a block whose members each visit tiles of their own, one after another
_PADDING = (-1, 0, 0, 0, 0, 0)


class Placement:
    """The tables' contents, on the host. `columns.py` says what the columns hold."""

    def __init__(self, layout: Layout) -> None:
        self.spans = layout.spans
        self.positions = layout.positions
        self.rows: list[tuple[int, ...]] = []
        self.recurrences: list[tuple[int, ...]] = []
        self.lists = array("i")  # whatever has no fixed length
        for span in layout.spans:
            if span.recurrence:
                self._add_recurrence(span)
            self._add_rows(span)

    def blocks(self, members: int) -> tuple[list[tuple[int, int, bool]], list[int]]:
        """Blocks of up to this many rows; and each wave's first block, and then their number."""
        blocks: list[tuple[int, int, bool]] = []
        waves: list[int] = []
        row = 0
        for span in self.spans:
            end = row + span.rows
            straight_end = end if _is_chain(span.parents) else end - len(span.parents)
            while row < end:
                if row % WAVE == 0:
                    waves.append(len(blocks))
                count = min(members, end - row, WAVE - row % WAVE)
                if row + count > straight_end:
                    count = min(count, _BRANCHING_MEMBERS)
                blocks.append((row, count, row + count > straight_end))
                row += count
        return blocks, [*waves, len(blocks)]

    def _add_rows(self, span: Span) -> None:
        def slot(index: int) -> int:
            return span.pages[index // PAGE] * PAGE + index % PAGE

        end, pages = span.first_slot + span.rows, len(self.lists)
        self.lists.extend(span.pages[: pages_for(end)])
        is_chain = _is_chain(span.parents)
        for index in range(span.first_slot, end):
            length, path = index + 1, len(self.lists)
            if index >= span.trunk and not is_chain:
                nodes = _path_to(index - span.trunk, span.parents)
                self.lists.extend(slot(span.trunk + node) for node in nodes)
                length = span.trunk + len(nodes)
            self.rows.append((slot(index), length, length if index < span.trunk else end, span.trunk, pages, path))

    def _add_recurrence(self, span: Span) -> None:
        own, nodes = span.recurrence, len(span.parents)
        assert own
        # A state cannot step back, so a node whose parent was not the last step is reached anew from the trunk.
        visits: list[int] = []
        for node in range(max(nodes - span.rows, 0), nodes):
            visits += [node] if visits[-1:] == [span.parents[node]] else _path_to(node, span.parents)
        addresses = [address for state in (own.before, own.after, own.stored) for address in _addresses(state)]
        recent = len(own.before.recent)
        rows = own.stored_at, recent, len(self.rows), recent + span.rows - nodes
        self.recurrences.append((*addresses, *rows, nodes, len(self.lists), len(visits)))
        self.lists.extend([*span.parents, *visits])


class Tables:
    """For passes of up to `rows` rows, and `room` entries of lists."""

    def __init__(self, cache: TritonCache, rows: int, room: int) -> None:
        def zeros(*shape: int, dtype: torch.dtype = torch.int32) -> torch.Tensor:
            return torch.zeros(shape, dtype=dtype, device=cache.items.device)

        self.cache = cache
        self.rows = zeros(rows, ROW_COLUMNS.value)
        self.lists = zeros(room)
        self.rotations = zeros(rows, cache.shape.rotation_width, dtype=torch.float32)
        self.recurrences = zeros(rows, RECURRENCE_COLUMNS.value, dtype=torch.int64)
        self.live = zeros(1)  # rows
        self.sequences = zeros(1)
        self._blocks: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        self.clear()

    def clear(self) -> None:
        """Make every row padding."""
        self.place(Placement(Layout(self.cache, (), ())))

    def place(self, placement: Placement) -> None:
        self._placement = placement
        _fill(self.rows, placement.rows + [_PADDING] * (len(self.rows) - len(placement.rows)))
        _fill(self.lists, placement.lists)
        if placement.positions:
            _fill(self.rotations, self.cache.shape.rotations(placement.positions, placement.spans))
        _fill(self.live, [len(placement.rows)])
        if self.cache.shape.recurrent:
            _fill(self.recurrences, placement.recurrences)
            _fill(self.sequences, [len(placement.recurrences)])
        for members in self._blocks:
            self._fill_blocks(members)

    def blocks(self, members: int) -> tuple[torch.Tensor, torch.Tensor]:
        """As `Placement.blocks`. The first call uploads them, and so must come before a recording."""
        if members not in self._blocks:
            rows = len(self.rows)
            self._blocks[members] = (
                self.rows.new_zeros(rows, BLOCK_COLUMNS.value),
                self.rows.new_zeros(rows // WAVE + 2),
            )
            self._fill_blocks(members)
        return self._blocks[members]

    def _fill_blocks(self, members: int) -> None:
        blocks, waves = self._placement.blocks(members)
        _fill(self._blocks[members][0], blocks)
        _fill(self._blocks[members][1], waves)


def _fill(buffer: torch.Tensor, values: ArrayLike) -> None:
    """The start of the buffer. CUDA has staged the values by the time that this returns, and does not wait."""
    host = torch.from_numpy(np.array(values)).to(buffer.dtype)
    if host.numel():
        buffer[: len(host)].copy_(host, non_blocking=True)


def _is_chain(parents: Sequence[int]) -> bool:
    return all(parent == node - 1 for node, parent in enumerate(parents))


def _path_to(node: int, parents: Sequence[int]) -> list[int]:
    path = [node]
    while parents[path[-1]] != ROOT:
        path.append(parents[path[-1]])
    return path[::-1]


def _addresses(state: RecurrentState | None) -> tuple[int, int]:
    return (state.matrices.data_ptr(), state.recent.data_ptr()) if state else (0, 0)
