"""Qwen3: a norm on each head's query and key."""

from dataclasses import replace
from typing import Self

from draftwire.engine.models.qwen2 import Qwen2
from draftwire.engine.weights.settings import Settings


class Qwen3(Qwen2):
    defaults = {
        **Qwen2.defaults,
        "head_dim": 128,
    }

    @classmethod
    def read(cls, config: Settings, context: int | None = None) -> Self:
        bias = config.get("attention_bias", bool, False)
        return replace(super().read(config, context), qkv_bias=bias, output_bias=bias, qk_norm=True)
