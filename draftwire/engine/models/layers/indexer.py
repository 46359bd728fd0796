"""An indexer, which chooses the blocks of positions that each row attends to."""

import torch

from draftwire.engine.models.layers.cache.spec import Paged
from draftwire.engine.models.layers.loader import Loader
from draftwire.engine.models.layers.ops import Attention, Convolution, Indexer, IndexerShape, Ops, Rows


class BlockIndexer:
    """A block's key is the mean of its positions' keys.

    Every slot gets the mean that ends there, so that a slot depends on nothing but its row and that row's ancestors.
    """

    def __init__(self, loader: Loader, name: str, shape: IndexerShape, key_rope: int) -> None:
        """`key_rope` counts through the config's `ropes`. The queries have the first."""
        config = loader.config
        queries = {f"{name}.index_q_proj": shape.heads * shape.size}
        self._queries = loader.matrix(queries, config.hidden_size, bias=False)
        self._keys = loader.matrix({f"{name}.index_k_proj": shape.size}, config.hidden_size, bias=False)
        weights = torch.full((shape.block, shape.size), 1 / shape.block, device=loader.backend.device)
        self._mean = Convolution.with_cache(loader.cache, name, weights)
        self._stored = Attention(
            loader.cache.add(Paged(name, heads=1, size=shape.size, has_values=False)),
            shape.heads,
            query_norm=loader.norm(f"{name}.q_layernorm", shape.size),
            key_norm=loader.norm(f"{name}.k_layernorm", shape.size),
            rotary=config.ropes.columns(key_rope),
            query_rotary=config.ropes.columns(0),
        )
        self._indexer = Indexer(self._stored.cache, shape)

    def __call__(self, ops: Ops[Rows], x: Rows) -> Rows:
        """The blocks that are hidden from each row."""
        keys = ops.convolve(ops.linear(x, self._keys), self._mean)
        queries = ops.store(ops.concat(ops.linear(x, self._queries), keys), self._stored)
        return ops.hide_blocks(queries, self._indexer)
