"""Self-attention over the KV cache."""

from dataclasses import replace
from typing import Any

from draftwire.engine.models.layers.loader import Loader
from draftwire.engine.models.layers.mlp import block_output
from draftwire.engine.models.layers.ops import Attention, Ops, Rows


class SelfAttention:
    def __init__(
        self, loader: Loader, prefix: str, index: int, *, inputs: int | None = None, rope: int = 0, **options: Any
    ) -> None:
        """`rope` counts through the config's `rope` and `other_ropes`, and `options` are fields of `Attention`."""
        config, name = loader.config, f"{prefix}.self_attn"
        hidden, size = config.hidden_size, config.head_size
        queries, keys = config.heads * size, config.kv_heads * size
        widths = {f"{name}.q_proj": queries, f"{name}.k_proj": keys, f"{name}.v_proj": keys}
        self.qkv = loader.matrix(widths, inputs or hidden, bias=config.qkv_bias)
        self.output = loader.matrix({f"{name}.o_proj": hidden}, queries, bias=config.output_bias)

        norms = {"query_norm": f"{name}.q_norm", "key_norm": f"{name}.k_norm"}
        stored = any(f"{norm}.weight" in loader.weights for norm in norms.values())
        if config.qk_norm or (config.qk_norm is None and stored):
            options |= {field: loader.norm(norm, size) for field, norm in norms.items()}
        rotary = config.cache_shape.rotation_columns(rope)
        usual = Attention(index, config.heads, config.windows[index], head_size=size, rotary=rotary)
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
