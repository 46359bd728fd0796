"""The pages that a sequence holds: all of them in a table with no window, and otherwise a range that slides along."""

from array import array
from bisect import bisect
from collections.abc import Iterable, Iterator, Sequence

from draftwire.engine.models.layers.cache.layout import PageTable, Slots
from draftwire.engine.models.layers.cache.plan import PAGE, PagePlan, Table, pages_for
from draftwire.engine.runners.pages import Page, PagePool
from draftwire.limits import MAX_SEQUENCE_TOKENS


def first_page(table: Table, trunk: int) -> int:
    """Counted back from the last full page, so that a prefix which ends there can be found while the sequence runs."""
    return max(trunk - trunk % PAGE - table.window, 0) // PAGE if table.window else 0


def most_pages(table: Table, slots: int, lookahead: int) -> int:
    """That a sequence of so many slots holds at once. Each end of a window may lie within a page."""
    if not table.window:
        return pages_for(slots)
    return min(pages_for(slots), pages_for(table.window + lookahead) + 2)


def most_frames(plan: PagePlan, slots: int, lookahead: int) -> int:
    return sum(table.groups * most_pages(table, slots, lookahead) for table in plan.tables)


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
    """A sequence's in one table: those from `first` up to `end`."""

    __slots__ = "_number", "_pages", "_pool", "_table", "end", "first"
    frames: "array[int]"  # which a back end takes in by one copy

    def __init__(self, pool: PagePool, plan: PagePlan, number: int, prefix: Sequence[bytes]) -> None:
        """It starts with the cached pages of a prefix."""
        self._pool = pool
        self._number = number
        self._table = table = plan.tables[number]
        self.first, self.end = first_page(table, len(prefix) * PAGE), len(prefix)
        self._pages: list[Page] = [pool.share((number, key)) for key in prefix[self.first :]]
        super().__init__(array("i", [frame for page in self._pages for frame in page]), self.first * table.groups)

    def frames_needed(self, trunk: int, slots: int, lookahead: int) -> int:
        """What `extend` would take from the pool, less what `drop_behind` would free."""
        first, end = self._wanted(trunk, slots, lookahead)
        return (end - self.end) * self._table.groups - self._pool.freed_by(self._pages[: first - self.first])

    def drop_behind(self, trunk: int) -> None:
        if behind := first_page(self._table, trunk) - self.first:
            self._pool.give_back(self._pages[:behind])
            del self._pages[:behind], self.frames[: behind * self._table.groups]
            self.first += behind
            self.dropped = self.first * self._table.groups

    def extend(self, trunk: int, slots: int, lookahead: int) -> None:
        _, end = self._wanted(trunk, slots, lookahead)
        for _ in range(end - self.end):
            self._pages.append(page := self._pool.take(self._table.groups))
            self.frames.extend(page)
        self.end = end

    def mark_written(self, first: int, end: int) -> None:
        groups = self._table.groups
        self._pool.mark_written(self.frames[first * groups - self.dropped : end * groups - self.dropped])

    def publish(self, page: int, key: bytes) -> None:
        self._pool.publish(self._pages[page - self.first], (self._number, key))

    def release(self) -> None:
        self._pool.give_back(self._pages)

    def _wanted(self, trunk: int, slots: int, lookahead: int) -> tuple[int, int]:
        first = first_page(self._table, trunk)
        return first, max(first + most_pages(self._table, slots - first * PAGE, lookahead), self.end)


def in_every_group(plan: PagePlan, slots: Sequence[tuple[Sequence[PageTable], int]]) -> Slots:
    """Where some slots of sequences are in the cache, given each with its sequence's tables."""
    found = []
    for number, (_, groups) in enumerate(plan.tables):
        for group in range(groups):
            found.append([
                (own := tables[number]).frames[slot // PAGE * groups + group - own.dropped] * PAGE + slot % PAGE
                for tables, slot in slots
            ])  # fmt: skip
    return found
