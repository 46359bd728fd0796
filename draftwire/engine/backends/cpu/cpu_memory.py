"""Memory for the kernels, straight from the operating system: zeroed, and not resident until it is written."""

import mmap
from collections.abc import Sequence
from contextlib import suppress
from itertools import cycle

import torch

from draftwire.engine.backends.topology import running_on
from draftwire.errors import ConfigError

_SLAB_BYTES = 256 << 20
_LINE = 64
_HUGE_PAGE = 2 << 20
_LEAST_DIVIDED_BYTES = 2 * _HUGE_PAGE  # the pages of smaller matrices, such as experts, go to the nodes in turn


def _map(size: int, advice: str) -> torch.Tensor:
    try:
        memory = mmap.mmap(-1, max(size, 1), flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    except OSError as error:
        raise ConfigError(f"cannot reserve {size / 2**30:.1f} GiB of memory: {error.strerror}") from None
    with suppress(AttributeError, OSError):  # only some systems take this advice
        memory.madvise(getattr(mmap, advice))
    return torch.frombuffer(memory, dtype=torch.uint8)[:size]


def sparse_zeros(size: int) -> torch.Tensor:
    """Bytes for a cache, of which little is in use at first: huge pages would make most of it resident at once."""
    return _map(size, "MADV_NOHUGEPAGE")


class WeightArena:
    """Packs matrices end to end in huge pages, which spares a pass over them most of its TLB misses."""

    def __init__(self, nodes: Sequence[frozenset[int]] = ()) -> None:
        """For each of the pool's threads, `nodes` has the processors of its NUMA node; or it is empty."""
        self._nodes = nodes
        self._rest = torch.empty(0, dtype=torch.uint8)
        self._turns = cycle(dict.fromkeys(nodes))

    def take(self, size: int) -> torch.Tensor:
        padded = -(-size // _LINE) * _LINE
        if padded > len(self._rest):
            slab = _map(max(padded, _SLAB_BYTES) + _HUGE_PAGE, "MADV_HUGEPAGE")
            self._rest = slab[-slab.data_ptr() % _HUGE_PAGE :]
        if self._nodes:
            self._place(padded)
        taken, self._rest = self._rest[:size], self._rest[padded:]
        return taken

    def _place(self, size: int) -> None:
        """Put each huge page that begins in the next matrix on the node of the thread whose share of the strips it is.

        Linux gives a page to the node that first writes it. Unlike `mbind`, that needs no privilege in a container.
        """
        for start in range(-self._rest.data_ptr() % _HUGE_PAGE, size, _HUGE_PAGE):
            if size < _LEAST_DIVIDED_BYTES:
                node = next(self._turns)
            else:
                node = self._nodes[min(start + _HUGE_PAGE // 2, size - 1) * len(self._nodes) // size]
            with running_on(node):
                self._rest[start : start + _HUGE_PAGE : mmap.PAGESIZE] = 0
