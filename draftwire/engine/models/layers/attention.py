"""Self-attention over the KV cache."""

from dataclasses import replace
from typing import Any

from draftwire.engine.models.layers.cache.spec import Paged
from draftwire.engine.models.layers.loader import Loader
from draftwire.engine.models.layers.mlp import block_output
from draftwire.engine.models.layers.ops import Attention, Ops, Rows


class SelfAttention:
    def __init__(
        self,
        loader: Loader,
        prefix: str,
        index: int,
        *,
        inputs: int | None = None,
        rope: int = 0,
        cache: Paged | None = None,
        **options: Any,
    ) -> None:
        """`rope` counts through the config's `ropes`, and `options` are fields of `Attention`.

        `cache` is for a layer whose heads are not the config's. If it is an earlier layer's, this one only reads it.
        """
        config, name = loader.config, f"{prefix}.self_attn"
        cache = cache or Paged(name, config.kv_heads, config.head_size, config.windows[index])
        writes = cache.name == name
        queries, keys = config.heads * cache.size, cache.heads * cache.size
        widths, norms = {f"{name}.q_proj": queries}, {"query_norm": f"{name}.q_norm"}
        if writes:
            loader.cache.add(cache)
            widths |= {f"{name}.k_proj": keys, f"{name}.v_proj": keys}
            norms["key_norm"] = f"{name}.k_norm"
        self.qkv = loader.matrix(widths, inputs or config.hidden_size, bias=config.qkv_bias)
        self.output = loader.matrix({f"{name}.o_proj": config.hidden_size}, queries, bias=config.output_bias)

        stored = any(f"{norm}.weight" in loader.weights for norm in norms.values())
        if config.qk_norm or (config.qk_norm is None and stored):
            options |= {field: loader.norm(norm, cache.size) for field, norm in norms.items()}
        usual = Attention(cache, config.heads, cache.window, writes=writes, rotary=config.ropes.columns(rope))
        self.attention = replace(usual, **options)

    def __call__(self, ops: Ops[Rows], x: Rows, residual: Rows | None = None) -> Rows:
        return block_output(ops, self.attend(ops, x), self.output, residual)

    def project(self, ops: Ops[Rows], x: Rows) -> Rows:
        """Queries, keys and values, side by side."""
        return ops.linear(x, self.qkv)

    def inject(self, ops: Ops[Rows], x: Rows) -> Rows:
        """Put the keys and values of `x` in the cache, and return its queries."""
        return ops.store(self.project(ops, x), self.attention)

    def attend(self, ops: Ops[Rows], x: Rows) -> Rows:
        return ops.attend(self.inject(ops, x), self.attention)
