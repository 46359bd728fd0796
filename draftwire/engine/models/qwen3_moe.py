"""Qwen3 with experts, in all layers or in some."""

from dataclasses import dataclass, replace
from typing import Self

from draftwire.engine.models.family import DecoderLayer
from draftwire.engine.models.layers.config import ExpertsConfig
from draftwire.engine.models.layers.experts import MixtureOfExperts, unstack_experts
from draftwire.engine.models.layers.layer import Layer
from draftwire.engine.models.layers.loader import Loader
from draftwire.engine.models.qwen3 import Qwen3
from draftwire.engine.weights.checkpoint import Checkpoint
from draftwire.engine.weights.settings import Settings


@dataclass(frozen=True)
class Qwen3Moe(Qwen3):
    defaults = {
        "vocab_size": 151936,
        "hidden_size": 2048,
        "intermediate_size": 6144,
        "num_hidden_layers": 24,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
        "max_position_embeddings": 32768,
        "sliding_window": 4096,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
    }

    sparse: tuple[bool, ...] = ()

    @classmethod
    def read(cls, config: Settings, context: int | None = None) -> Self:
        model = super().read(config.updated({"max_window_layers": 0}), context)
        normalize = config.get("norm_topk_prob", bool, False)
        dense, period = config.ids("mlp_only_layers"), config.size("decoder_sparse_step", 1)
        return replace(
            model,
            experts=ExpertsConfig.read(config, "num_experts", "moe_intermediate_size", normalize=normalize),
            sparse=tuple(layer not in dense and (layer + 1) % period == 0 for layer in range(model.layers)),
        )

    def tidy(self, checkpoint: Checkpoint) -> None:
        super().tidy(checkpoint)
        unstack_experts(checkpoint, self)

    def layer(self, loader: Loader, prefix: str, index: int) -> DecoderLayer:
        return Layer(
            loader, prefix, index, mlp=MixtureOfExperts(loader, f"{prefix}.mlp") if self.sparse[index] else None
        )
