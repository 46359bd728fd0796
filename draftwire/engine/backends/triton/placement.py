"""From a pass's layout to the contents of its tables. `columns.py` says what they hold."""

from array import array
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from draftwire.engine.backends.triton.columns import LENGTH, PAGES, PATH, ROW_COLUMNS, SLOT, TRUNK, WHOLE
from draftwire.engine.models.layers.cache.layout import Layout, RecurrentState, Span
from draftwire.engine.models.layers.cache.plan import PAGE
from draftwire.tree import ROOT, is_chain

WAVE = 512  # rows that attend in one launch; no block has rows of two

_BRANCHING_MEMBERS = 8  # of a block whose members each visit tiles of their own, one after another


class Placement:
    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self.lists = lists = array("i")  # whatever has no fixed length
        self.recurrences: list[tuple[int, ...]] = []
        self._runs: list[tuple[int, int, bool]] = []  # of rows that may share blocks: first, end, and if they branch
        shared: list[int] = []  # what all the rows of each span start from
        trees: list[tuple[Span, int]] = []  # those that are no chain, each with the end of its rows
        counts, row = [], 0
        for span in layout.spans:
            end = row + span.rows
            shared += span.first_slot - row, span.first_slot + span.rows, span.trunk
            for table in span.tables:
                shared.append(len(lists) - table.dropped)
                lists.extend(table.frames)
            counts.append(span.rows)
            if not span.parents or is_chain(span.parents):  # in which a row's ancestors are the slots before it
                self._runs.append((row, end, False))
            else:
                root = max(end - len(span.parents) - 1, row)  # it goes with the nodes, so a small tree is one block
                self._runs += (row, root, False), (root, end, True)
                trees.append((span, end))
            if span.recurrence:
                self.recurrences.append(self._add_recurrence(span, row))
            row = end

        tables = len(layout.cache.plan.pages.tables)
        spread = np.array(shared, np.int32).reshape(-1, 3 + tables).repeat(counts, axis=0).T
        slot, trunk = spread[0] + np.arange(row, dtype=np.int32), spread[2]
        self.rows = np.zeros((tables, row, ROW_COLUMNS.value), np.int32)
        column = self.rows.transpose(2, 0, 1)
        column[SLOT.value], column[TRUNK.value], column[PAGES.value] = slot, trunk, spread[3:]
        column[LENGTH.value] = length = slot + 1
        column[WHOLE.value] = np.where(slot < trunk, length, spread[1])
        if trees:
            self._add_paths(trees)

    def blocks(self, members: int) -> tuple[list[int], list[int]]:
        """The columns of blocks of up to this many rows; and each wave's first block, and then their number."""
        blocks: list[int] = []
        waves, wave_end = [0], WAVE
        for row, end, branches in self._runs:
            most = min(members, _BRANCHING_MEMBERS) if branches else members
            while row < end:
                if row == wave_end:
                    waves.append(len(blocks) // 3)
                    wave_end += WAVE
                count = min(most, end - row, wave_end - row)
                blocks += row, count, branches
                row += count
        return blocks, [*waves, len(blocks) // 3]

    def _slots(self, pages: NDArray[Any], indices: NDArray[Any], groups: int) -> NDArray[Any]:
        """[indices, groups]: where in the cache some slots of sequences are, given the offsets of their frames."""
        page, offset = np.divmod(indices[:, None], PAGE)
        frames = np.frombuffer(self.lists, np.int32).take(pages[:, None] + page * groups + np.arange(groups))
        slots: NDArray[Any] = (frames * PAGE + offset).astype(np.int32)
        return slots

    def _add_paths(self, trees: Sequence[tuple[Span, int]]) -> None:
        """For all the nodes together. Those of earlier passes have no row in this one, and may still be ancestors."""
        all_parents: list[int] = []
        shared: list[int] = []
        for span, end in trees:
            shared += len(all_parents), end - span.rows, end - len(span.parents)
            all_parents += span.parents
        counts = [len(span.parents) for span, _ in trees]
        first_node, first_row, row_of_first = np.array(shared).reshape(-1, 3).repeat(counts, axis=0).T
        trunk = self.rows[0, :, TRUNK.value][first_row]
        nodes, parents = np.arange(len(all_parents)), np.array(all_parents)

        links = np.append(np.where(parents == ROOT, ROOT, parents + first_node), ROOT)  # ROOT reads the last
        levels = [nodes]
        while (above := links[levels[-1]]).max() != ROOT:
            levels.append(above)
        ancestors = np.array(levels[::-1])  # [deepest, nodes]: each column ends with a node's path
        depths = (ancestors != ROOT).sum(0)

        indices = nodes - first_node  # within each tree
        own = row_of_first + indices >= first_row
        rows, starts = (row_of_first + indices)[own], ((nodes + 1) * len(levels) - depths)[own]
        self.rows[:, rows, LENGTH.value] = (trunk + depths)[own]
        for table, (_, groups) in zip(self.rows, self.layout.cache.plan.pages.tables, strict=True):
            slots = self._slots(table[:, PAGES.value][first_row], trunk + indices, groups)
            table[:, PATH.value][rows] = len(self.lists) + starts * groups
            self.lists.frombytes(slots.take(ancestors.T, axis=0).tobytes())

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
    return (state.items.data_ptr(), state.recent.data_ptr()) if state else (0, 0)
