"""Gemma 2: a norm on both sides of each block, soft caps, and a window in every other layer."""

from dataclasses import dataclass, replace
from typing import Self

from draftwire.engine.models.family import DecoderLayer, Family
from draftwire.engine.models.layers.attention import SelfAttention
from draftwire.engine.models.layers.config import read_windows
from draftwire.engine.models.layers.loader import Loader
from draftwire.engine.models.layers.mlp import Mlp
from draftwire.engine.models.layers.ops import Ops, Rows
from draftwire.engine.weights.settings import Settings


@dataclass(frozen=True)
class Gemma2(Family):
    defaults = {
        "vocab_size": 256000,
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "num_hidden_layers": 26,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "max_position_embeddings": 8192,
        "head_dim": 256,
        "sliding_window": 4096,
        "tie_word_embeddings": True,
        "query_pre_attn_scalar": 256,
        "attn_logit_softcapping": 50.0,
        "final_logit_softcapping": 30.0,
    }

    score_scale: float = 0.0
    score_cap: float = 0.0

    @classmethod
    def read(cls, config: Settings, context: int | None = None) -> Self:
        activation = config.get("hidden_activation", str, "gelu_pytorch_tanh")
        model = super().read(config.updated({"hidden_act": activation}), context)
        bias = config.get("attention_bias", bool, False)
        return replace(
            model,
            windows=read_windows(config, lambda layer: layer % 2 == 0),
            qkv_bias=bias,
            output_bias=bias,
            norm_offset=1.0,
            embedding_scale=model.hidden_size**0.5,
            logit_cap=config.get("final_logit_softcapping", float, 0.0),
            score_scale=config.positive("query_pre_attn_scalar") ** -0.5,
            score_cap=config.get("attn_logit_softcapping", float, 0.0),
        )

    def layer(self, loader: Loader, prefix: str, index: int) -> DecoderLayer:
        return GemmaLayer(
            loader, prefix, SelfAttention(loader, prefix, index, scale=self.score_scale, cap=self.score_cap)
        )


class GemmaLayer:
    def __init__(self, loader: Loader, prefix: str, attention: SelfAttention) -> None:
        self._before_attention = loader.norm(f"{prefix}.input_layernorm")
        self._attention = attention
        self._after_attention = loader.norm(f"{prefix}.post_attention_layernorm")
        self._before_mlp = loader.norm(f"{prefix}.pre_feedforward_layernorm")
        self._mlp = Mlp(loader, f"{prefix}.mlp")
        self._after_mlp = loader.norm(f"{prefix}.post_feedforward_layernorm")

    def __call__(self, ops: Ops[Rows], x: Rows) -> Rows:
        attended = self._attention(ops, ops.norm(x, self._before_attention))
        x = ops.add(x, ops.norm(attended, self._after_attention))
        return ops.add(x, ops.norm(self._mlp(ops, ops.norm(x, self._before_mlp)), self._after_mlp))
