"""Who holds which page of the KV cache, and which full pages can be found again by their tokens."""

import hashlib
import heapq
from array import array
from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence

from draftwire.engine.models.layers.layout import PAGE


def page_key(previous: bytes, tokens: Sequence[int]) -> bytes:
    """Names a page by its tokens and, through the previous page's key, all that came before them."""
    return hashlib.blake2b(previous + array("I", tokens).tobytes(), digest_size=16).digest()


class PagePool:
    """Every page is held, cached or blank. A cached page has no holder, and is reused when the pool cannot grow."""

    def __init__(self, total: int, cacheable: int) -> None:
        """Only the pages below `cacheable` outlive their holders, and are reused before any above it."""
        self.total = total
        self._cacheable = cacheable
        self._blank = list(range(total))  # a heap: low pages first keeps the memory in use small and contiguous
        self._cached: OrderedDict[int, None] = OrderedDict()  # the least recently used first
        self._holders: dict[int, int] = {}
        self._page_by_key: dict[bytes, int] = {}
        self._key_by_page: dict[int, bytes] = {}
        self._written: set[int] = set()  # on the host, only these take up memory
        # Given how many pages have been written, how many there is memory for at this moment.
        self.ceiling: Callable[[int], int] = lambda written: total

    @property
    def available(self) -> int:
        return len(self._blank) + len(self._cached)

    def has_memory_for(self, more: int) -> bool:
        """Whether this many more pages can be held without taking memory that other programs have come to need."""
        held, written = len(self._holders) + more, len(self._written)
        return more <= 0 or held <= written or held <= self.ceiling(written)

    def mark_written(self, pages: Iterable[int]) -> None:
        self._written.update(pages)

    def take(self) -> int:
        if self._blank and (not self._cached or self._may_grow_into(self._blank[0])):
            page = heapq.heappop(self._blank)
        else:
            page, _ = self._cached.popitem(last=False)
            del self._page_by_key[self._key_by_page.pop(page)]
        self._holders[page] = 1
        return page

    def published_keys(self, previous: bytes, tokens: Sequence[int]) -> list[bytes]:
        """Those of the pages that hold the longest beginning of the tokens."""
        keys = []
        for start in range(0, len(tokens) - PAGE + 1, PAGE):
            previous = page_key(previous, tokens[start : start + PAGE])
            if previous not in self._page_by_key:
                break
            keys.append(previous)
        return keys

    def share(self, key: bytes) -> int | None:
        """Hold the page published under `key`, if there is one."""
        page = self._page_by_key.get(key)
        if page is not None:
            self._cached.pop(page, None)
            self._holders[page] = self._holders.get(page, 0) + 1
        return page

    def publish(self, page: int, key: bytes) -> None:
        """Offer a full page, which must never be written again, for sharing."""
        if self._page_by_key.setdefault(key, page) == page:
            self._key_by_page[page] = key

    def give_back(self, pages: Sequence[int]) -> None:
        # A sequence's last page goes first, and so is reused first: its earlier ones are of use without it.
        for page in reversed(pages):
            self._holders[page] -= 1
            if self._holders[page]:
                continue
            del self._holders[page]
            if page >= self._cacheable and page in self._key_by_page:
                del self._page_by_key[self._key_by_page.pop(page)]
            if page in self._key_by_page:
                self._cached[page] = None
            else:
                heapq.heappush(self._blank, page)

    def _may_grow_into(self, page: int) -> bool:
        return page < self._cacheable and (page in self._written or page < self.ceiling(len(self._written)))
