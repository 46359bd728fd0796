"""OLMo 2: a norm after each block and none before, and one over all heads' queries and over all their keys."""

from dataclasses import replace
from typing import Self

from draftwire.engine.models.family import DecoderLayer, Family
from draftwire.engine.models.layers.attention import SelfAttention
from draftwire.engine.models.layers.loader import Loader, Split
from draftwire.engine.models.layers.mlp import Mlp
from draftwire.engine.models.layers.ops import Ops, Rows
from draftwire.engine.weights.settings import Settings


class Olmo2(Family):
    defaults = {
        "vocab_size": 50304,
        "hidden_size": 4096,
        "intermediate_size": 11008,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "max_position_embeddings": 2048,
        "rms_norm_eps": 1e-05,
    }

    @classmethod
    def read(cls, config: Settings, context: int | None = None) -> Self:
        bias = config.get("attention_bias", bool, False)
        return replace(super().read(config, context), qkv_bias=bias, output_bias=bias)

    def splits(self) -> dict[str, Split]:
        splits = super().splits()
        return splits | {"q_norm": splits["q_proj"], "k_norm": splits["k_proj"]}

    def layer(self, loader: Loader, prefix: str, index: int) -> DecoderLayer:
        attention, mlp = _Attention(loader, prefix, index), Mlp(loader, f"{prefix}.mlp")
        after_attention = loader.norm(f"{prefix}.post_attention_layernorm")
        after_mlp = loader.norm(f"{prefix}.post_feedforward_layernorm")

        def run(ops: Ops[Rows], x: Rows) -> Rows:
            x = ops.add(x, ops.norm(attention(ops, x), after_attention))
            return ops.add(x, ops.norm(mlp(ops, x), after_mlp))

        return run


class _Attention(SelfAttention):
    def __init__(self, loader: Loader, prefix: str, index: int) -> None:
        super().__init__(loader, prefix, index)
        config, name = loader.config, f"{prefix}.self_attn"
        self._query_norm = replace(loader.norm(f"{name}.q_norm", config.heads * config.head_size), across_ranks=True)
        self._key_norm = replace(loader.norm(f"{name}.k_norm", config.kv_heads * config.head_size), across_ranks=True)

    def project(self, ops: Ops[Rows], x: Rows) -> Rows:
        qkv, first, width = super().project(ops, x), len(self._query_norm.weight), len(self._key_norm.weight)
        queries = ops.norm(ops.columns(qkv, 0, first), self._query_norm)
        keys = ops.norm(ops.columns(qkv, first, first + width), self._key_norm)
        return ops.concat(ops.concat(queries, keys), ops.columns(qkv, first + width, first + 2 * width))
