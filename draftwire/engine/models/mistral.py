"""Mistral: a window, if there is one, in every layer."""

from dataclasses import replace
from typing import Self

from draftwire.engine.models.family import Family
from draftwire.engine.models.layers.config import read_windows
from draftwire.engine.weights.settings import Settings


class Mistral(Family):
    defaults = {
        "vocab_size": 32000,
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "max_position_embeddings": 131072,
        "sliding_window": 4096,
    }

    @classmethod
    def read(cls, config: Settings, context: int | None = None) -> Self:
        return replace(super().read(config, context), windows=read_windows(config, lambda layer: True))
