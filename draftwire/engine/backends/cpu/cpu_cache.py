"""The paged cache in the layout that the attention kernel reads.

Each vector of an entry has a page's items together, with its size padded to whole vectors of the processor's:

    keys     [size, PAGE]: transposed, so that one vector scores several slots
    values   [PAGE, size]

In an int8 cache, a float32 scale for each of the page's slots follows the items.
"""

import struct
from collections import defaultdict
from collections.abc import Iterator
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from draftwire.engine.backends.cpu.cpu_memory import sparse_zeros
from draftwire.engine.models.layers.cache.layout import Slots
from draftwire.engine.models.layers.cache.plan import PAGE, CachePlan, pages_for
from draftwire.engine.models.layers.cache.spec import Paged

_SCALE_BYTES = 4
_OVERRUN_BYTES = 256  # the kernel may read this far past the last values


def vector_bytes(dtype: torch.dtype, size: int) -> int:
    return _padded(size) * dtype.itemsize + (_SCALE_BYTES if dtype == torch.int8 else 0)


def _padded(size: int) -> int:
    return pages_for(size) * PAGE


class CpuCache:
    def __init__(self, plan: CachePlan, frames: int, dtype: torch.dtype) -> None:
        self.plan = plan
        self._dtype = dtype
        memory = sparse_zeros(frames * plan.pages.frame_bytes + _OVERRUN_BYTES).numpy()
        self._planes = memory[:-_OVERRUN_BYTES].reshape(plan.pages.planes, frames, PAGE * plan.pages.width)
        self._structs = np.frombuffer(b"".join(map(self._struct, plan.spec.paged.values())), np.uint8)
        self.address = self._structs.ctypes.data

        # A plan puts the entries of one shape in consecutive planes, so a commit moves all of those at once.
        runs = defaultdict(list)
        first_groups = [0, *accumulate(table.groups for table in plan.pages.tables)]
        for name, place in plan.pages.places.items():
            entry = plan.spec.paged[name]
            group = first_groups[place.table] + place.group
            runs[group, place.offset, entry.heads, entry.size, entry.has_values].append(entry)
        self._parts = [(group, part) for (group, *_), run in runs.items() for part in self._slot_views(run)]

    def copy(self, sources: Slots, destinations: Slots) -> None:
        frames, offsets = np.divmod([sources, destinations], PAGE)
        for group, part in self._parts:
            part[frames[1, group], offsets[1, group]] = part[frames[0, group], offsets[0, group]]

    def _pages(self, first: Paged, entries: int = 1) -> NDArray[np.uint8]:
        """[entries, vectors, frames, the bytes of a page]."""
        place, size = self.plan.pages.places[first.name], vector_bytes(self._dtype, first.size)
        planes = self._planes[place.plane : place.plane + entries * first.vectors]
        own = planes[..., PAGE * place.offset : PAGE * (place.offset + size)]
        return own.reshape(entries, first.vectors, *own.shape[1:])

    def _struct(self, entry: Paged) -> bytes:
        """A `struct cache`."""
        pages, place = self._pages(entry)[0], self.plan.pages.places[entry.name]
        values = pages[entry.heads :].ctypes.data if entry.has_values else 0
        memory = pages.ctypes.data, values, *self._planes.strides[:2], self._dtype.itemsize
        table = place.table, place.group, self.plan.pages.tables[place.table].groups
        return struct.pack("PPNNiiiiii", *memory, entry.heads, entry.size, *table)

    def _slot_views(self, run: list[Paged]) -> Iterator[NDArray[Any]]:
        """All that a slot of these entries has, in views that begin [frames, PAGE]."""
        entry, size, item_bytes = run[0], _padded(run[0].size), self._dtype.itemsize
        items, scales = np.split(self._pages(entry, len(run)), [PAGE * size * item_bytes], axis=-1)
        keys, values = np.split(items.view(f"i{item_bytes}"), [entry.heads], axis=1)
        yield keys.reshape(*keys.shape[:3], size, PAGE).transpose(2, 4, 0, 1, 3)
        if entry.has_values:
            yield values.reshape(*values.shape[:3], PAGE, size).transpose(2, 3, 0, 1, 4)
        if self._dtype == torch.int8:
            yield scales.view(np.float32).transpose(2, 3, 0, 1)
