"""Where each entry of a cache lies in memory.

A sequence has a *table* of pages for each window that its layers have, so that it can give back the pages behind a
window and keep the others. All tables draw on one pool of equal *frames*. So a table's entries are packed into *groups*
that each fill a frame, and a page takes one frame for each group. Gemma 3 12B has eight layers to a frame: a page
of its full layers takes one, and a page of its 40 windowed layers five.

The memory is [planes, frames, PAGE slots, width]. A vector has its own plane, or shares one with the vectors of
other entries if it is narrower than the widest.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from math import gcd, prod
from typing import NamedTuple

from draftwire.engine.models.layers.cache.spec import CacheSpec, Paged

PAGE = 16  # slots in a page

_FAIR_WASTE = 1 + 1 / 16  # a closer fit is not worth more groups, each of which costs the host some work
_STATE_ALIGNMENT = 16  # items


def pages_for(slots: int) -> int:
    return -(-slots // PAGE)


class Table(NamedTuple):
    window: int  # 0 keeps every page
    groups: int


class Place(NamedTuple):
    """Of a paged entry."""

    table: int
    group: int  # among its table's
    plane: int  # the first; its other vectors have the next ones
    offset: int  # bytes into a plane's width


class StatePlace(NamedTuple):
    """Of a recurrent entry, within a `RecurrentState`."""

    first_item: int
    first_column: int


@dataclass(frozen=True)
class PagePlan:
    tables: tuple[Table, ...]
    places: Mapping[str, Place]
    planes: int
    width: int  # bytes

    @property
    def groups(self) -> int:
        return sum(table.groups for table in self.tables)

    @property
    def frame_bytes(self) -> int:
        return self.planes * PAGE * self.width

    @property
    def slot_bytes(self) -> int:
        """Of a token that every layer still has."""
        return self.groups * self.planes * self.width


class StatePlan:
    """All the recurrent entries lie side by side, so a sequence has one state however many kinds there are."""

    def __init__(self, spec: CacheSpec) -> None:
        self.places: dict[str, StatePlace] = {}
        self.items = self.columns = self.history = 0
        for entry in spec.recurrent.values():
            self.places[entry.name] = StatePlace(self.items, self.columns)
            self.items += prod(entry.state)
            self.items += -self.items % _STATE_ALIGNMENT
            self.columns += entry.inputs
            self.history = max(self.history, entry.history)


class CachePlan:
    def __init__(self, spec: CacheSpec, vector_bytes: Callable[[int], int], *, one_table: bool = False) -> None:
        """`vector_bytes` is given a vector's size. With `one_table`, a page is kept while any layer can see it."""
        self.spec = spec
        self.states = StatePlan(spec)
        by_window = defaultdict(list)
        for entry in spec.paged.values():
            by_window[entry.window].append(entry)
        if not by_window:
            self.pages = PagePlan((Table(0, 1),), {}, planes=0, width=0)
            return
        if one_table:
            widest = 0 if 0 in by_window else max(by_window)
            self.pages = _best_packing({widest: list(spec.paged.values())}, vector_bytes)
        else:
            self.pages = _best_packing(by_window, vector_bytes)


def _best_packing(tables: Mapping[int, Sequence[Paged]], vector_bytes: Callable[[int], int]) -> PagePlan:
    """Of all shapes of a frame that waste little, the one that needs the fewest groups."""
    entries = [entry for own in tables.values() for entry in own]
    sizes = {vector_bytes(entry.size) for entry in entries}
    widths = sorted({max(sizes) + -max(sizes) % size for size in sizes})
    vectors = [entry.vectors for entry in entries]
    heights = range(max(vectors), sum(vectors) + 1, gcd(*vectors))
    needed = [sum(entry.vectors * vector_bytes(entry.size) for entry in own) for own in tables.values()]

    def cost(plan: PagePlan) -> tuple[float, int, int]:
        taken = [table.groups * plan.planes * plan.width for table in plan.tables]
        waste = max(each / least for each, least in zip(taken, needed, strict=True))
        return max(waste, _FAIR_WASTE), plan.groups, plan.frame_bytes

    shelves = {width: [_shelves(own, width, vector_bytes) for own in tables.values()] for width in widths}
    plans = (_stack(tables, shelves[width], planes, width) for width in widths for planes in heights)
    return min(plans, key=cost)


_Shelf = list[tuple[Paged, int]]  # entries of one shape that share their planes, each with its offset


def _shelves(entries: Iterable[Paged], width: int, vector_bytes: Callable[[int], int]) -> list[_Shelf]:
    """Those of one shape are next to each other."""
    by_shape = defaultdict(list)
    for entry in entries:
        by_shape[entry.heads, entry.size, entry.has_values].append(entry)
    shelves = []
    for alike in by_shape.values():
        size = vector_bytes(alike[0].size)
        offsets = range(0, width - size + 1, size)
        for first in range(0, len(alike), len(offsets)):
            shelves.append(list(zip(alike[first:], offsets, strict=False)))
    return shelves


def _stack(windows: Iterable[int], shelves: Sequence[Sequence[_Shelf]], planes: int, width: int) -> PagePlan:
    """Each table's shelves fill one group after another."""
    tables: list[Table] = []
    places = {}
    for window, own in zip(windows, shelves, strict=True):
        group = plane = 0
        for shelf in own:
            height = shelf[0][0].vectors
            if plane + height > planes:
                group, plane = group + 1, 0
            for entry, offset in shelf:
                places[entry.name] = Place(len(tables), group, plane, offset)
            plane += height
        tables.append(Table(window, group + 1))
    return PagePlan(tuple(tables), places, planes, width)
