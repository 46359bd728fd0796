"""Attention whose keys and values are products of one small latent, which is all that the cache holds.

No key or value is ever made. A head's query goes through its key matrix instead, which takes it to where the latents
are, and the latents' weighted sum goes through its value matrix.
"""

from dataclasses import dataclass, replace
from operator import itemgetter

import torch

from draftwire.engine.models.layers.cache.spec import Paged
from draftwire.engine.models.layers.loader import Loader, Split
from draftwire.engine.models.layers.mlp import block_output
from draftwire.engine.models.layers.ops import Attention, HeadMatrices, Matrix, Norm, Ops, Rows
from draftwire.engine.weights.checkpoint import Checkpoint
from draftwire.engine.weights.quantized import QuantizedMatrix, dense

_EPS = 1e-6  # of the two inner norms, whatever the config says of the others


@dataclass(frozen=True)
class LatentConfig:
    rank: int = 1
    query_rank: int = 0  # 0 if the queries come straight from the input
    rotated: int = 2  # the part of a query and a key that RoPE turns, which all heads' keys share
    unrotated: int = 1
    value_size: int = 1
    scale: float = 1.0
    interleaved: bool = True  # RoPE pairs neighbours in the checkpoint, and not halves

    @property
    def query_size(self) -> int:
        return self.rotated + self.unrotated

    @property
    def cached(self) -> int:
        return self.rotated + self.rank

    def splits(self, heads: int) -> dict[str, Split]:
        return {
            **dict.fromkeys(("q_proj", "q_b_proj"), Split(heads, self.query_size)),
            "kv_b_proj": Split(heads, self.unrotated + self.value_size),
            "k_b_proj": Split(heads, self.rank),
            "v_b_proj": Split(heads, self.value_size),
            "o_proj": Split(heads, self.value_size, by_input=True),
        }

    def put_rotated_first(self, checkpoint: Checkpoint, name: str) -> None:
        """In each query and in the latent, and in halves, since that is what `store` turns."""
        turned = torch.arange(self.rotated)
        if self.interleaved:
            turned = turned.view(-1, 2).T.flatten()
        queries = f"{name}.q_b_proj.weight" if self.query_rank else f"{name}.q_proj.weight"
        latents = [f"{name}.kv_a_proj_with_mqa.{kind}" for kind in ("weight", "bias")]
        for stored, others in {queries: self.unrotated, **dict.fromkeys(latents, self.rank)}.items():
            order = torch.cat([others + turned, torch.arange(others)])
            if stored in checkpoint and (shape := checkpoint.shape(stored))[0] % len(order) == 0:
                rows = torch.arange(shape[0]).view(-1, len(order))[:, order].flatten()
                checkpoint.split(stored, shape, {stored: itemgetter(rows)})


class LatentAttention:
    def __init__(self, loader: Loader, name: str, config: LatentConfig) -> None:
        model = loader.config
        hidden, heads = model.hidden_size, model.heads
        self._config = config
        self._narrow: tuple[Matrix, Norm] | None = None
        if config.query_rank:
            narrow = loader.matrix({f"{name}.q_a_proj": config.query_rank}, hidden, bias=model.qkv_bias)
            self._narrow = narrow, replace(loader.norm(f"{name}.q_a_layernorm", config.query_rank), eps=_EPS)
        queries = f"{name}.q_b_proj" if config.query_rank else f"{name}.q_proj"
        self._queries = loader.matrix({queries: heads * config.query_size}, config.query_rank or hidden, bias=False)
        self._latent = loader.matrix({f"{name}.kv_a_proj_with_mqa": config.cached}, hidden, bias=model.qkv_bias)
        self._latent_norm = replace(loader.norm(f"{name}.kv_a_layernorm", config.rank), eps=_EPS)
        keys, values = _head_matrices(loader, name, config)
        self._keys = HeadMatrices(keys, skipped=config.rotated, keeps_skipped=True)
        self._values = HeadMatrices(values, skipped=config.rotated)
        self._output = loader.matrix({f"{name}.o_proj": hidden}, heads * config.value_size, bias=model.output_bias)
        cache = loader.cache.add(Paged(name, heads=1, size=config.cached, has_values=False))
        self._attention = Attention(cache, heads, scale=config.scale)

    def __call__(self, ops: Ops[Rows], x: Rows, residual: Rows | None = None, growth: Rows | None = None) -> Rows:
        """`growth` has a factor for each row's queries."""
        queries = ops.each_head(self._project_queries(ops, x, growth), self._keys)
        both, rotated = ops.linear(x, self._latent), self._config.rotated
        latent = ops.norm(ops.columns(both, rotated, self._config.cached), self._latent_norm)
        stored = ops.store(ops.concat(queries, ops.concat(ops.columns(both, 0, rotated), latent)), self._attention)
        values = ops.each_head(ops.attend(stored, self._attention), self._values)
        return block_output(ops, values, self._output, residual)

    def _project_queries(self, ops: Ops[Rows], x: Rows, growth: Rows | None) -> Rows:
        if self._narrow:
            matrix, norm = self._narrow
            x = ops.norm(ops.linear(x, matrix), norm)
        queries = ops.linear(x, self._queries)
        return queries if growth is None else ops.gate(queries, growth, "identity")


def _head_matrices(loader: Loader, name: str, config: LatentConfig) -> tuple[list[Matrix], list[Matrix]]:
    """For each head, [rank, unrotated] for its keys and [value_size, rank] for its values."""
    heads, backend = loader.config.heads, loader.backend

    def by_head(module: str, height: int, inputs: int) -> list[torch.Tensor | QuantizedMatrix]:
        whole = loader.weights.take_matrix(f"{name}.{module}.weight", heads * height, inputs)
        return [whole[head * height : (head + 1) * height] for head in range(heads)]

    if f"{name}.k_b_proj.weight" in loader.weights:  # a GGUF has them so already
        keys, values = (
            by_head("k_b_proj", config.rank, config.unrotated),
            by_head("v_b_proj", config.value_size, config.rank),
        )
        return [backend.matrix(each) for each in keys], [backend.matrix(each) for each in values]
    # A quantized matrix has to be expanded before it can be transposed.
    pairs = by_head("kv_b_proj", config.unrotated + config.value_size, config.rank)
    transposed = [backend.exact_matrix(dense(pair[: config.unrotated]).T.contiguous()) for pair in pairs]
    return transposed, [backend.matrix(pair[config.unrotated :]) for pair in pairs]
