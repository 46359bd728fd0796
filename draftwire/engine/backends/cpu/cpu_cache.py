"""The KV cache in the layout that the attention kernel reads.

Keys and values are each [layers, KV heads, pages] of one page's items, with a head's size padded to whole vectors:

    keys     [size, PAGE]: transposed, so that one vector scores several slots
    values   [PAGE, size]

In an int8 cache, a float32 scale for each of the page's slots follows the items.
"""

from collections.abc import Sequence

import numpy as np
import torch

from draftwire.engine.backends.cpu.cpu_memory import sparse_zeros
from draftwire.engine.models.layers.layout import PAGE, CacheShape, pages_for

_SCALE_BYTES = 4
_OVERRUN_BYTES = 256  # the kernel may read this far past the last values


def _padded_size(shape: CacheShape) -> int:
    return pages_for(shape.head_size) * PAGE


def _vector_bytes(shape: CacheShape, dtype: torch.dtype) -> int:
    """Of one head's key, or its value."""
    return _padded_size(shape) * dtype.itemsize + (_SCALE_BYTES if dtype == torch.int8 else 0)


def slot_bytes(shape: CacheShape, dtype: torch.dtype) -> int:
    return 2 * shape.layers * shape.kv_heads * _vector_bytes(shape, dtype)


class CpuCache:
    def __init__(self, shape: CacheShape, pages: int, dtype: torch.dtype) -> None:
        self.shape = shape
        heads, size = shape.layers * shape.kv_heads, _padded_size(shape)
        memory = sparse_zeros(pages * PAGE * slot_bytes(shape, dtype) + _OVERRUN_BYTES).numpy()
        both = memory[:-_OVERRUN_BYTES].reshape(2, heads, pages, PAGE * _vector_bytes(shape, dtype))
        self.struct = (*(each.ctypes.data for each in both), dtype.itemsize, shape.kv_heads, pages, shape.head_size)

        items, scales = np.split(both, [PAGE * size * dtype.itemsize], axis=-1)
        keys, values = items.view(f"i{dtype.itemsize}")
        # All that a slot has, in views that begin [pages, PAGE].
        self._parts = [
            keys.reshape(heads, pages, size, PAGE).transpose(1, 3, 0, 2),
            values.reshape(heads, pages, PAGE, size).transpose(1, 2, 0, 3),
        ]
        if dtype == torch.int8:
            self._parts.append(scales.view(np.float32).transpose(2, 3, 0, 1))

    def copy(self, sources: Sequence[int], destinations: Sequence[int]) -> None:
        source, destination = np.divmod(sources, PAGE), np.divmod(destinations, PAGE)
        for part in self._parts:
            part[destination] = part[source]
