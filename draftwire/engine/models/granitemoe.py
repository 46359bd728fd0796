"""Granite, with experts in every layer."""

import re
from dataclasses import replace
from typing import Self

from draftwire.engine.models.granite import Granite
from draftwire.engine.models.layers.config import ExpertsConfig
from draftwire.engine.models.layers.experts import MixtureOfExperts, unstack_experts
from draftwire.engine.models.layers.layer import Block
from draftwire.engine.models.layers.loader import Loader
from draftwire.engine.weights.checkpoint import Checkpoint
from draftwire.engine.weights.names import GRANITE_EXPERTS
from draftwire.engine.weights.settings import Settings


class GraniteMoe(Granite):
    defaults = {**Granite.defaults, "num_experts": 8, "num_experts_per_tok": 2}

    @classmethod
    def read(cls, config: Settings, context: int | None = None) -> Self:
        experts = ExpertsConfig.read(config, "num_experts", "intermediate_size")
        return replace(super().read(config, context), experts=experts, mlp_bias=False)

    def tidy(self, checkpoint: Checkpoint) -> None:
        super().tidy(checkpoint)
        for stored, name in GRANITE_EXPERTS.items():
            checkpoint.rename(re.escape(stored), name)
        checkpoint.rename(r"\.block_sparse_moe\.", ".mlp.")
        unstack_experts(checkpoint, self)

    def mlp(self, loader: Loader, name: str) -> Block:
        return MixtureOfExperts(loader, name, router="router")
