"""The KV cache in the layout that the attention kernel reads."""

from collections.abc import Sequence

import numpy as np
import torch

from draftwire.engine.backends.cpu.cpu_matrix import FORMATS
from draftwire.engine.backends.cpu.cpu_memory import sparse_zeros
from draftwire.engine.models.layers.layout import PAGE, CacheShape, pages_for


def value_size(shape: CacheShape) -> int:
    """A head's values are padded to whole vectors."""
    return pages_for(shape.head_size) * PAGE


class CpuCache:
    def __init__(self, shape: CacheShape, pages: int, dtype: torch.dtype) -> None:
        self.shape = shape
        heads = shape.layers * shape.kv_heads
        # A page's keys are transposed, so that one vector scores several of them.
        self._keys = sparse_zeros((heads, pages, shape.head_size, PAGE), dtype).numpy()
        self._values = sparse_zeros((heads, pages * PAGE, value_size(shape)), dtype).numpy()
        addresses = self._keys.ctypes.data, self._values.ctypes.data
        self.struct = (*addresses, FORMATS[dtype], shape.kv_heads, pages, shape.head_size)

    def copy(self, sources: Sequence[int], destinations: Sequence[int]) -> None:
        (from_page, from_slot), (to_page, to_slot) = np.divmod(sources, PAGE), np.divmod(destinations, PAGE)
        self._keys[:, to_page, :, to_slot] = self._keys[:, from_page, :, from_slot]
        self._values[:, list(destinations)] = self._values[:, list(sources)]
