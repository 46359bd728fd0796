"""How much of the host's memory a service may take, within its container's limit."""

import math
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import proclimits
import psutil

from draftwire.errors import ConfigError
from draftwire.process.options import PREFILL_ROWS, DeviceOptions

# A target and a drafter that share a host see the same free memory, so their shares add up to one.
_TARGET_SHARE = 0.75
_DRAFT_SHARE = 0.25
_WORKING_BYTES = 128 << 20  # for logits, messages and grammars
_ROW_BYTES = 128 << 10  # of activations, for each row of a pass
_READING_SECONDS = 0.1  # how long a reading of the free memory is good for


@dataclass(frozen=True)
class FreeMemory:
    bytes: int
    with_swap: int  # what can be taken before the system kills a process
    within: str  # the bound, in words


def free_memory() -> FreeMemory:
    host = psutil.virtual_memory()
    limits = proclimits.describe()
    if limits.memory_budget:
        free = limits.memory_budget.available + _cached_files(limits)
        if free < host.available:
            return FreeMemory(free, free, f"the container's limit of {in_words(limits.memory_budget.limit)}")
    with_swap = host.available + psutil.swap_memory().free
    if sys.platform == "darwin":  # which makes swap as it needs it
        with_swap = host.total
    return FreeMemory(host.available, with_swap, f"the host's {in_words(host.total)}")


def _cached_files(limits: proclimits.Description) -> int:
    """What proclimits counts as used, although the kernel would drop it: above all, the files of the model.

    Files that are mapped, such as torch's code, are in use.
    """
    assert limits.memory_limit_level
    lines = Path(limits.memory_limit_level, "memory.stat").read_text().splitlines()
    # cgroup v1 lists a group's own figures, and then the totals that include the groups below it.
    stat = {name.removeprefix("total_"): int(value) for name, value in map(str.split, lines)}
    unwritten = min(limits.raw_memory_unflushed_cache or 0, stat["inactive_file"])
    mapped = stat.get("file_mapped", stat.get("mapped_file", 0))
    return stat.get("active_file", 0) + unwritten - mapped


def in_words(size: float) -> str:
    if size < 1 << 30:
        return f"{size / 2**20:.0f} MiB"
    return f"{size / 2**30:.2f} GiB"


class HostMemory:
    """One service's claim on the memory that is free."""

    def __init__(self, options: DeviceOptions, *, drafter: bool) -> None:
        self._share = (_DRAFT_SHARE if drafter else _TARGET_SHARE) / options.tensor_parallel_size
        self._working = _WORKING_BYTES + (options.max_num_batched_tokens or PREFILL_ROWS) * _ROW_BYTES
        self._ceiling = 0
        self._read_at = -math.inf

    def require(self, size: int, purpose: str, remedy: str) -> FreeMemory:
        """Refuse to start unless `size` bytes fit beside the working memory of a pass."""
        free = free_memory()
        if size + self._working > free.with_swap:
            raise ConfigError(
                f"{purpose} needs {in_words(size + self._working)} of memory ({in_words(self._working)} of it "
                f"to work in), but {in_words(max(free.with_swap, 0))} is free within {free.within}: {remedy}"
            )
        return free

    def for_cache(self, free: FreeMemory) -> int:
        return int(self._share * max(free.bytes - self._working, 0))

    def cache_ceiling(self, resident: int) -> int:
        """The bytes to which a cache that has filled `resident` may grow, now that others may have grown too."""
        if time.monotonic() > self._read_at + _READING_SECONDS:
            self._ceiling = resident + self.for_cache(free_memory())
            self._read_at = time.monotonic()
        return self._ceiling
