"""The KV cache, in which each head's keys of a page lie together."""

from collections.abc import Sequence

import torch

from draftwire.engine.backends.torch.transfer import upload
from draftwire.engine.models.layers.layout import PAGE, CacheShape


class TritonCache:
    def __init__(self, shape: CacheShape, pages: int, dtype: torch.dtype, device: torch.device) -> None:
        self.shape = shape
        size = shape.layers, 2 * shape.kv_heads, pages * PAGE, shape.head_size  # the keys' heads, then the values'
        self.items = torch.empty(size, dtype=dtype, device=device)  # no kernel reads a slot before it is written

    def copy(self, sources: Sequence[int], destinations: Sequence[int]) -> None:
        origins, ends = upload(torch.tensor([sources, destinations]), self.items.device)
        self.items.index_copy_(2, ends, self.items.index_select(2, origins))
