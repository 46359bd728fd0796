"""Qwen2 and Qwen2.5: biased queries, keys and values, and an optional window in the later layers."""

from dataclasses import replace
from typing import Self

from draftwire.engine.models.family import Family
from draftwire.engine.models.layers.config import read_windows
from draftwire.engine.weights.settings import Settings


class Qwen2(Family):
    defaults = {
        "vocab_size": 151936,
        "hidden_size": 4096,
        "intermediate_size": 22016,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "num_key_value_heads": 32,
        "max_position_embeddings": 32768,
        "sliding_window": 4096,
    }

    @classmethod
    def read(cls, config: Settings, context: int | None = None) -> Self:
        sliding, first = config.get("use_sliding_window", bool, False), config.get("max_window_layers", int, 28)
        windows = read_windows(config, lambda layer: sliding and layer >= first)
        return replace(super().read(config, context), windows=windows, qkv_bias=True)
