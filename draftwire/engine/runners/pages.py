"""Who holds which page of the cache, and which full pages can be found again by their tokens."""

import hashlib
import heapq
from array import array
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable, Sequence

Page = tuple[int, ...]  # its frames


def page_key(previous: bytes, tokens: Sequence[int]) -> bytes:
    """Names a page by its tokens and, through the previous page's key, all that came before them."""
    return hashlib.blake2b(previous + array("I", tokens).tobytes(), digest_size=16).digest()


class PagePool:
    """Every frame is blank, or in a page that is held or cached.

    A cached page has no holder, and gives up its frames when the pool cannot grow.
    """

    def __init__(self, total: int, cacheable: int) -> None:
        """Both count frames. Only those below `cacheable` outlive their holders, and are reused before any above."""
        self.total = total
        self.available = total  # blank or cached
        self._cacheable = cacheable
        self._blank = list(range(total))  # a heap: low frames first keeps the memory in use small and contiguous
        self._cached: OrderedDict[Page, None] = OrderedDict()  # the least recently used first
        self._holders: dict[Page, int] = {}
        self._page_by_key: dict[Hashable, Page] = {}
        self._key_by_page: dict[Page, Hashable] = {}
        self._written: set[int] = set()  # on the host, only these take up memory
        # Given how many frames have been written, how many there is memory for at this moment.
        self.ceiling: Callable[[int], int] = lambda written: total

    def __contains__(self, key: Hashable) -> bool:
        return key in self._page_by_key

    def has_memory_for(self, more: int) -> bool:
        """Whether this many more frames can be held without taking memory that other programs have come to need."""
        held, written = self.total - self.available + more, len(self._written)
        return more <= 0 or held <= written or held <= self.ceiling(written)

    def mark_written(self, pages: Iterable[Page]) -> None:
        self._written.update(*pages)

    def take(self, frames: int) -> Page:
        taken = []
        for _ in range(frames):
            if self._cached and not (self._blank and self._may_grow_into(self._blank[0])):
                self._erase(self._cached.popitem(last=False)[0])
            taken.append(heapq.heappop(self._blank))
        page = tuple(taken)
        self._holders[page] = 1
        self.available -= frames
        return page

    def share(self, key: Hashable) -> Page:
        """Hold the page that is published under `key`."""
        page = self._page_by_key[key]
        if page in self._cached:
            del self._cached[page]
            self.available -= len(page)
        self._holders[page] = self._holders.get(page, 0) + 1
        return page

    def publish(self, page: Page, key: Hashable) -> None:
        """Offer a full page, which must never be written again, for sharing."""
        if self._page_by_key.setdefault(key, page) == page:
            self._key_by_page[page] = key

    def freed_by(self, pages: Iterable[Page]) -> int:
        """How many frames giving these back would make available."""
        return sum([len(page) for page in pages if self._holders[page] == 1])

    def give_back(self, pages: Sequence[Page]) -> None:
        # A sequence's last page goes first, and so is reused first: its earlier ones are of use without it.
        for page in reversed(pages):
            self._holders[page] -= 1
            if self._holders[page]:
                continue
            del self._holders[page]
            self.available += len(page)
            if page in self._key_by_page and max(page) < self._cacheable:
                self._cached[page] = None
            else:
                self._erase(page)

    def _erase(self, page: Page) -> None:
        if page in self._key_by_page:
            del self._page_by_key[self._key_by_page.pop(page)]
        for frame in page:
            heapq.heappush(self._blank, frame)

    def _may_grow_into(self, frame: int) -> bool:
        return frame < self._cacheable and (frame in self._written or frame < self.ceiling(len(self._written)))
