"""Qwen3.5 with experts, beside a shared one that has a gate of its own."""

from dataclasses import replace
from typing import Self

from draftwire.engine.models.layers.config import ExpertsConfig
from draftwire.engine.models.layers.experts import MixtureOfExperts, unstack_experts
from draftwire.engine.models.layers.layer import Block
from draftwire.engine.models.layers.loader import Loader
from draftwire.engine.models.qwen3_5 import Qwen35
from draftwire.engine.weights.checkpoint import Checkpoint
from draftwire.engine.weights.settings import Settings


class Qwen35Moe(Qwen35):
    defaults = {
        **Qwen35.defaults,
        "hidden_size": 2048,
        "num_hidden_layers": 40,
        "num_key_value_heads": 2,
        "num_experts": 256,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 512,
        "shared_expert_intermediate_size": 512,
    }

    @classmethod
    def read(cls, config: Settings, context: int | None = None) -> Self:
        shared = config.size("shared_expert_intermediate_size")
        experts = ExpertsConfig.read(config, "num_experts", "moe_intermediate_size", shared)
        # It has no dense MLP. A draft head that is trained for it takes this width.
        active = shared + experts.routing.chosen * experts.intermediate_size
        return replace(super().read(config.updated({"intermediate_size": active}), context), experts=experts)

    def tidy(self, checkpoint: Checkpoint) -> None:
        super().tidy(checkpoint)
        unstack_experts(checkpoint, self)

    def mlp(self, loader: Loader, name: str) -> Block:
        return MixtureOfExperts(loader, name, shared="shared_expert", shared_gate="shared_expert_gate")
