"""From a pass's layout to the contents of its tables. `columns.py` says what they hold.

Whatever follows from the shape of a span is worked out once for that shape. A pass is then arrays over its rows.
"""

from array import array
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from draftwire.engine.backends.triton.columns import PAGES, PATH, ROW_COLUMNS, TRUNK, WHOLE
from draftwire.engine.models.layers.cache.layout import Layout, RecurrentState, Span
from draftwire.engine.models.layers.cache.plan import PAGE
from draftwire.tree import is_chain, path_to

WAVE = 512  # rows that attend in one launch; no block has rows of two

_BRANCHING_MEMBERS = 8  # of a block whose members each visit tiles of their own, one after another

Int32s = NDArray[np.int32]


class _Shape(NamedTuple):
    """Slots count from the trunk's end. Its arrays of int32 are bytes, which are the quickest to join."""

    rows: bytes  # [rows, ROW_COLUMNS], in which PATH counts into `paths`
    paths: bytes  # the nodes on the path to each node. In a chain those are simply the slots before it.
    runs: tuple[tuple[int, bool], ...]  # of rows that may share blocks: how many, and whether they branch


@lru_cache(2048)  # small trees come in few shapes
def _shape_of(rows: int, parents: tuple[int, ...]) -> _Shape:
    columns, paths = array("i"), array("i")
    nodes, is_tree = len(parents), not is_chain(parents)
    for slot in range(nodes - rows, nodes):
        length, path = slot + 1, len(paths)
        if is_tree and slot >= 0:
            paths.extend(path_to(slot, parents))
            length = len(paths) - path
        columns.extend((slot, length, length if slot < 0 else nodes, 0, 0, path))
    branching = min(1 + nodes, rows) if is_tree else 0  # the root goes with the nodes, so a small tree is one block
    runs = (rows - branching, False), (branching, True)
    return _Shape(columns.tobytes(), paths.tobytes(), tuple(run for run in runs if run[0]))


class Placement:
    def __init__(self, layout: Layout) -> None:
        self.layout, spans = layout, layout.spans
        self.lists = array("i")  # whatever has no fixed length
        self._shapes = shapes = [_shape_of(span.rows, span.parents) for span in spans]
        self._counts = np.array([span.rows for span in spans], np.intp)
        # In a tower the trunk goes on past a span's rows, which only WHOLE needs to say.
        self._trunks = np.array([span.first_slot + span.rows - len(span.parents) for span in spans], np.int32)
        rows = _joined([shape.rows for shape in shapes]).reshape(-1, ROW_COLUMNS.value)
        paths = [shape.paths for shape in shapes]
        tables = enumerate(layout.cache.plan.pages.tables)
        self.rows = [self._add_table(number, table.groups, rows, paths) for number, table in tables]

        if layout.has_image:
            in_image = np.repeat([span.is_image for span in spans], self._counts)
            for own in self.rows:
                own[in_image, WHOLE.value] = np.repeat([span.trunk for span in spans], self._counts)[in_image]

        self.recurrences: list[tuple[int, ...]] = []
        if spans and spans[0].recurrence:
            first_rows = (self._counts.cumsum() - self._counts).tolist()
            self.recurrences = list(map(self._add_recurrence, spans, first_rows))

    def blocks(self, members: int) -> tuple[list[int], list[int]]:
        """The columns of blocks of up to this many rows; and each wave's first block, and then their number."""
        blocks: list[int] = []
        waves, wave_end, row = [0], WAVE, 0
        most = {False: members, True: min(members, _BRANCHING_MEMBERS)}
        for shape in self._shapes:
            for left, branches in shape.runs:
                while left:
                    if row == wave_end:
                        waves.append(len(blocks) // 3)
                        wave_end += WAVE
                    count = min(most[branches], left, wave_end - row)
                    blocks += row, count, branches
                    row += count
                    left -= count
        return blocks, [*waves, len(blocks) // 3]

    def _add_table(self, number: int, groups: int, rows: Int32s, paths: Sequence[bytes]) -> Int32s:
        """List the frames and the paths for one page table, and give its rows."""
        lists, offsets = self.lists, []
        for span in self.layout.spans:
            table = span.tables[number]
            offsets.append(len(lists) - table.dropped)
            lists.extend(table.frames)
        bases = np.zeros((len(offsets), ROW_COLUMNS.value), np.int32)  # what each span adds to its shape's rows
        bases[:, : TRUNK.value + 1] = self._trunks[:, None]
        bases[:, PAGES.value] = offsets
        if any(paths):
            lengths = np.array(list(map(len, paths))) // lists.itemsize
            bases[:, PATH.value] = len(lists) + (lengths.cumsum() - lengths) * groups
            indices = self._trunks.repeat(lengths) + _joined(paths)
            lists.frombytes(self._slots(bases[:, PAGES.value].repeat(lengths), indices, groups).tobytes())
        if groups > 1:
            rows = rows.copy()
            rows[:, PATH.value] *= groups
        return rows + bases.repeat(self._counts, axis=0)

    def _slots(self, pages: Int32s, indices: Int32s, groups: int) -> Int32s:
        """[indices, groups]: where in the cache some slots of sequences are, given the offsets of their frames."""
        page, offset = np.divmod(indices[:, None], PAGE)
        frames = np.frombuffer(self.lists, np.int32)[pages[:, None] + page * groups + np.arange(groups)]
        slots: Int32s = frames * PAGE + offset
        return slots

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


def _addresses(state: RecurrentState | None) -> tuple[int, int]:
    return (state.items.data_ptr(), state.recent.data_ptr()) if state else (0, 0)


def _joined(arrays: Sequence[bytes]) -> Int32s:
    return np.frombuffer(b"".join(arrays), np.int32)
