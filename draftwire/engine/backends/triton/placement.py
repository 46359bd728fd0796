"""From a pass's layout to the contents of its tables, in arrays over its rows. `columns.py` says what they hold."""

from array import array
from collections.abc import Sequence
from itertools import chain

import numpy as np

from draftwire.engine.models.layers.layout import PAGE, Layout, RecurrentState, Span
from draftwire.packed_trees import Ints
from draftwire.tree import ROOT, is_chain

WAVE = 512  # rows that attend in one launch; no block has rows of two

_BRANCHING_MEMBERS = 8  # of a block whose members each visit tiles of their own, one after another


class Placement:
    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        spans = layout.spans
        self.lists = array("i")  # whatever has no fixed length
        pages = []
        for span in spans:
            pages.append(len(self.lists))
            self.lists.extend(span.pages)
        columns = [each.rows for each in spans], [each.first_slot for each in spans], [each.trunk for each in spans]
        counts, first_slots, trunks, offsets = np.array([*columns, pages], np.int64)
        first_rows = counts.cumsum() - counts

        self._row = np.arange(len(layout.positions))
        self._owner = owner = np.arange(len(spans)).repeat(counts)  # each row's span
        self._first_row = first_rows[owner]
        self._index = index = self._row + (first_slots - first_rows)[owner]  # among the slots of its sequence
        self._trunk = trunk = trunks[owner]
        self._branches = np.zeros(len(index), bool)
        # In a chain, a row's ancestors are the slots before it, and it needs no path.
        self._length, self._path = index + 1, np.zeros_like(index)
        whole = np.where(index < trunk, self._length, (first_slots + counts)[owner])
        slots = self._slots(offsets[owner], index)
        branching = [not is_chain(span.parents) for span in spans]
        if any(branching):
            self._add_paths(trunks, offsets)
            # The root goes with the nodes, so that a small tree is one block.
            self._branches = np.array(branching)[owner] & (index >= trunk - 1)
        self.rows = np.array([slots, self._length, whole, trunk, offsets[owner], self._path]).T

        self.recurrences = []
        if spans and spans[0].recurrence:
            self.recurrences = list(map(self._add_recurrence, spans, first_rows.tolist()))

    def blocks(self, members: int) -> tuple[Ints, Ints]:
        """Blocks of up to this many rows; and each wave's first block, and then their number."""
        row = self._row
        # Blocks are counted off anew where a span, a wave or a tree begins.
        origin = np.maximum(self._first_row, row - row % WAVE)
        root = row - self._index + self._trunk - 1
        origin = np.where(self._branches, np.maximum(origin, root), origin)
        size = np.where(self._branches, min(members, _BRANCHING_MEMBERS), members)
        (firsts,) = ((row - origin) % size == 0).nonzero()
        ends = np.concatenate([firsts[1:], row[-1:] + 1])
        waves = firsts.searchsorted(np.arange(0, len(row) + WAVE, WAVE))
        return np.array([firsts, ends - firsts, self._branches[firsts]]).T, waves

    def _slots(self, offsets: Ints, indices: Ints) -> Ints:
        """Where in the cache some slots of sequences are. Their pages are at those offsets in the lists."""
        pages, places = np.divmod(indices, PAGE)
        slots: Ints = np.frombuffer(self.lists, np.int32)[offsets + pages] * PAGE + places
        return slots

    def _add_paths(self, trunks: Ints, offsets: Ints) -> None:
        """For the nodes of all the spans together, those of earlier passes included."""
        trees = [span.parents for span in self.layout.spans]
        counts = np.array(list(map(len, trees)))
        first_nodes, owner = counts.cumsum() - counts, np.arange(len(trees)).repeat(counts)
        parents = np.array([*chain.from_iterable(trees), ROOT])  # a link of ROOT reads the last
        links = parents.copy()
        links[:-1] += first_nodes[owner] * (parents[:-1] != ROOT)
        nodes = np.arange(len(owner))
        slots = self._slots(offsets[owner], nodes + (trunks - first_nodes)[owner])

        levels = [nodes]
        while (above := links[levels[-1]]).max() != ROOT:
            levels.append(above)
        ancestors = np.array(levels[::-1])  # [deepest, nodes]: each column ends with a node's path
        depths = (ancestors != ROOT).sum(0)
        paths = len(self.lists) + (nodes + 1) * len(levels) - depths
        self.lists.frombytes(slots.astype(np.int32)[ancestors.T].tobytes())

        (rows,) = (self._index >= self._trunk).nonzero()
        own = (first_nodes[self._owner] + self._index - self._trunk)[rows]
        self._length[rows], self._path[rows] = self._trunk[rows] + depths[own], paths[own]

    def _add_recurrence(self, span: Span, first_row: int) -> tuple[int, ...]:
        own, nodes = span.recurrence, len(span.parents)
        assert own
        # A state cannot step back, so a node whose parent was not the last step is reached anew from the trunk.
        visits: list[int] = []
        for node in range(max(nodes - span.rows, 0), nodes):
            visits += [node] if visits[-1:] == [span.parents[node]] else path_to(node, span.parents)
        addresses = [address for state in (own.before, own.after, own.stored) for address in _addresses(state)]
        recent, offset = len(own.before.recent), len(self.lists)
        self.lists.extend([*span.parents, *visits])
        return *addresses, own.stored_at, recent, first_row, recent + span.rows - nodes, nodes, offset, len(visits)


def path_to(node: int, parents: Sequence[int]) -> list[int]:
    path = [node]
    while parents[path[-1]] != ROOT:
        path.append(parents[path[-1]])
    return path[::-1]


def _addresses(state: RecurrentState | None) -> tuple[int, int]:
    return (state.matrices.data_ptr(), state.recent.data_ptr()) if state else (0, 0)
