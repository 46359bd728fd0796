"""Llama."""

from dataclasses import replace
from typing import Self

from draftwire.engine.models.family import Family
from draftwire.engine.weights.settings import Settings


class Llama(Family):
    defaults = {
        "vocab_size": 32000,
        "hidden_size": 4096,
        "intermediate_size": 11008,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "max_position_embeddings": 2048,
    }

    @classmethod
    def read(cls, config: Settings, context: int | None = None) -> Self:
        bias = config.get("attention_bias", bool, False)
        mlp_bias = config.get("mlp_bias", bool, False)
        return replace(super().read(config, context), qkv_bias=bias, output_bias=bias, mlp_bias=mlp_bias)
