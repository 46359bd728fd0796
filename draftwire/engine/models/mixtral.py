"""Mixtral: Mistral, with experts in every layer."""

from dataclasses import replace
from typing import Self

from draftwire.engine.models.family import DecoderLayer
from draftwire.engine.models.layers.config import ExpertsConfig
from draftwire.engine.models.layers.experts import MixtureOfExperts, unstack_experts
from draftwire.engine.models.layers.layer import Layer
from draftwire.engine.models.layers.loader import Loader
from draftwire.engine.models.mistral import Mistral
from draftwire.engine.weights.checkpoint import Checkpoint
from draftwire.engine.weights.settings import Settings

_PROJECTIONS = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}


class Mixtral(Mistral):
    defaults = {
        **Mistral.defaults,
        "rms_norm_eps": 1e-05,
        "rope_theta": 1000000.0,
        "sliding_window": None,
        "num_experts": 8,
        "num_experts_per_tok": 2,
    }

    @classmethod
    def read(cls, config: Settings, context: int | None = None) -> Self:
        return replace(
            super().read(config, context), experts=ExpertsConfig.read(config, "num_experts", "intermediate_size")
        )

    def tidy(self, checkpoint: Checkpoint) -> None:
        super().tidy(checkpoint)
        checkpoint.rename(r"\.block_sparse_moe\.", ".mlp.")
        for stored, name in _PROJECTIONS.items():
            checkpoint.rename(rf"\.{stored}\.", f".{name}.")
        unstack_experts(checkpoint, self)

    def layer(self, loader: Loader, prefix: str, index: int) -> DecoderLayer:
        return Layer(loader, prefix, index, mlp=MixtureOfExperts(loader, f"{prefix}.mlp"))
