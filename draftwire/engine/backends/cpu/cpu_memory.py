"""Memory for the kernels, straight from the operating system: zeroed, and not resident until it is written."""

import mmap
from contextlib import suppress
from math import prod

import torch

from draftwire.errors import ConfigError

_SLAB_BYTES = 256 << 20
_LINE = 64


def _map(size: int, advice: str) -> torch.Tensor:
    try:
        memory = mmap.mmap(-1, max(size, 1), flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    except OSError as error:
        raise ConfigError(f"cannot reserve {size / 2**30:.1f} GiB of memory: {error.strerror}") from None
    with suppress(AttributeError, OSError):  # only some systems take this advice
        memory.madvise(getattr(mmap, advice))
    return torch.frombuffer(memory, dtype=torch.uint8)[:size]


def sparse_zeros(shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    """For a cache, of which little is in use at first: huge pages would make most of it resident at once."""
    return _map(prod(shape) * dtype.itemsize, "MADV_NOHUGEPAGE").view(dtype).view(shape)


class WeightArena:
    """Packs matrices end to end in huge pages, which spares a pass over them most of its TLB misses."""

    def __init__(self) -> None:
        self._rest = torch.empty(0, dtype=torch.uint8)

    def take(self, size: int) -> torch.Tensor:
        padded = -(-size // _LINE) * _LINE
        if padded > len(self._rest):
            self._rest = _map(max(padded, _SLAB_BYTES), "MADV_HUGEPAGE")
        taken, self._rest = self._rest[:size], self._rest[padded:]
        return taken
