"""The pages that a sequence holds: all of them in a table with no window, and otherwise a range that slides along."""

from array import array
from bisect import bisect
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from draftwire.engine.models.layers.cache.layout import PageTable, Slots
from draftwire.engine.models.layers.cache.plan import PAGE, PagePlan, Table, pages_for
from draftwire.engine.runners.pages import Page, PagePool
from draftwire.limits import MAX_SEQUENCE_TOKENS


def first_page(table: Table, trunk: int) -> int:
    """Counted back from the last full page, so that a prefix which ends there can be found while the sequence runs."""
    return max(trunk - trunk % PAGE - table.window, 0) // PAGE if table.window else 0


def window_pages(table: Table, lookahead: int) -> int:
    """The most that a sequence holds at once. Each end of a window may lie within a page."""
    return pages_for(table.window + lookahead) + 2


def most_frames(plan: PagePlan, slots: int, lookahead: int) -> int:
    """That a sequence of so many slots holds at once."""
    frames = 0
    for table in plan.tables:
        pages = pages_for(slots)
        if table.window:
            pages = min(pages, window_pages(table, lookahead))
        frames += pages * table.groups
    return frames


def longest_sequence(plan: PagePlan, frames: int, lookahead: int) -> int:
    lengths = range(PAGE, MAX_SEQUENCE_TOKENS + 1, PAGE)
    return PAGE * bisect(lengths, frames, key=lambda slots: most_frames(plan, slots, lookahead))


def cached_prefixes(pool: PagePool, plan: PagePlan, keys: Iterable[bytes]) -> Iterator[tuple[bytes, bool]]:
    """The keys of a sequence's pages, each with whether the pool has all that it takes to go on from that page's end.

    They stop where that can no longer be.
    """
    missing = [-1] * len(plan.tables)  # the last page that each table lacks
    for page, key in enumerate(keys):
        is_whole = True
        for number, table in enumerate(plan.tables):
            if (number, key) not in pool:
                if not table.window:
                    return
                missing[number] = page
            is_whole &= missing[number] < first_page(table, (page + 1) * PAGE)
        yield key, is_whole


class HeldPages(PageTable):
    """A sequence's in a table that keeps them all: those from `first` up to `end`."""

    __slots__ = "_number", "_pool", "_table", "end", "first", "pages"
    frames: "array[int]"  # which a back end takes in by one copy

    def __init__(self, pool: PagePool, table: Table, number: int, prefix: Sequence[bytes]) -> None:
        """It starts with the cached pages of a prefix."""
        self._pool = pool
        self._table = table
        self._number = number
        self.first, self.end = first_page(table, len(prefix) * PAGE), len(prefix)
        self.pages: list[Page] = [pool.share((number, key)) for key in prefix[self.first :]]
        super().__init__(array("i", [frame for page in self.pages for frame in page]), self.first * table.groups)

    def frames_needed(self, trunk: int, end: int, lookahead: int) -> int:
        """What `extend` would take from the pool, less what `drop_behind` would free."""
        return max(end - self.end, 0) * self._table.groups

    def drop_behind(self, trunk: int) -> None:
        """Give back the pages that no later row can see."""

    def extend(self, end: int, lookahead: int) -> None:
        while self.end < end:
            self.pages.append(page := self._pool.take(self._table.groups))
            self.frames.extend(page)
            self.end += 1

    def publish(self, page: int, key: bytes) -> None:
        self._pool.publish(self.pages[page - self.first], (self._number, key))


class WindowPages(HeldPages):
    """The same in a table with a window."""

    __slots__ = ()

    def frames_needed(self, trunk: int, end: int, lookahead: int) -> int:
        first = first_page(self._table, trunk)
        end = min(end, first + window_pages(self._table, lookahead))
        return super().frames_needed(trunk, end, lookahead) - self._pool.freed_by(self.pages[: first - self.first])

    def drop_behind(self, trunk: int) -> None:
        if behind := first_page(self._table, trunk) - self.first:
            self._pool.give_back(self.pages[:behind])
            del self.pages[:behind], self.frames[: behind * self._table.groups]
            self.first += behind
            self.dropped = self.first * self._table.groups

    def extend(self, end: int, lookahead: int) -> None:
        super().extend(min(end, self.first + window_pages(self._table, lookahead)), lookahead)


def open_tables(pool: PagePool, plan: PagePlan, prefix: Sequence[bytes]) -> list[HeldPages]:
    return [
        (WindowPages if table.window else HeldPages)(pool, table, number, prefix)
        for number, table in enumerate(plan.tables)
    ]


def in_every_group(slots: Sequence[tuple[Sequence[HeldPages], int]]) -> Slots:
    """Where some slots of sequences are in the cache, given each with its sequence's tables."""
    numbers: list[int] = []
    for tables, slot in slots:
        numbers.append(slot % PAGE)
        for table in tables:
            numbers += table.pages[slot // PAGE - table.first]
    columns = np.array(numbers).reshape(len(slots), -1).T
    found: Slots = columns[1:] * PAGE + columns[0]
    return found
