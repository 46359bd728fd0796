"""Phi-3 and Phi-4: Mistral's layer, stored in fused tensors, with LongRoPE on all or part of each head."""

from dataclasses import replace
from typing import Self

from draftwire.engine.models.family import Family
from draftwire.engine.models.layers.config import read_windows
from draftwire.engine.models.layers.rope import scaling
from draftwire.engine.weights.checkpoint import Checkpoint, stacked_rows
from draftwire.engine.weights.settings import Settings


class Phi3(Family):
    partial_rotary = True
    defaults = {
        "vocab_size": 32064,
        "hidden_size": 3072,
        "intermediate_size": 8192,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "max_position_embeddings": 4096,
        "original_max_position_embeddings": 4096,
        "rms_norm_eps": 1e-05,
    }

    @classmethod
    def read(cls, config: Settings, context: int | None = None) -> Self:
        rope, kind = scaling(config)
        if kind in ("su", "yarn"):  # its first releases' names for LongRoPE
            config = config.updated({"rope_scaling": {**rope.values, "rope_type": "longrope"}})
        return replace(super().read(config, context), windows=read_windows(config, lambda layer: True))

    def tidy(self, checkpoint: Checkpoint) -> None:
        super().tidy(checkpoint)
        queries, keys, inner = self.heads * self.head_size, self.kv_heads * self.head_size, self.intermediate_size
        fused = {
            "self_attn.qkv_proj": {"self_attn.q_proj": queries, "self_attn.k_proj": keys, "self_attn.v_proj": keys},
            "mlp.gate_up_proj": {"mlp.gate_proj": inner, "mlp.up_proj": inner},
        }
        for index in range(self.layers):
            for name, heights in fused.items():
                parts = stacked_rows({f"model.layers.{index}.{part}.weight": rows for part, rows in heights.items()})
                checkpoint.split(
                    f"model.layers.{index}.{name}.weight", (sum(heights.values()), self.hidden_size), parts
                )
