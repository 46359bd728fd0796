"""GLM-4.5 to 4.7: experts that are chosen by sigmoid and by group, beside a shared one; RoPE on half of each head."""

from dataclasses import dataclass, replace
from typing import Self

from draftwire.engine.models.family import DecoderLayer, Family
from draftwire.engine.models.layers.config import ExpertsConfig
from draftwire.engine.models.layers.experts import MixtureOfExperts, unstack_experts
from draftwire.engine.models.layers.layer import Block, Layer
from draftwire.engine.models.layers.loader import Loader
from draftwire.engine.models.layers.mlp import Mlp
from draftwire.engine.weights.checkpoint import Checkpoint
from draftwire.engine.weights.settings import Settings


@dataclass(frozen=True)
class Glm4Moe(Family):
    partial_rotary = True
    defaults = {
        "vocab_size": 151552,
        "hidden_size": 4096,
        "intermediate_size": 10944,
        "num_hidden_layers": 46,
        "num_attention_heads": 96,
        "num_key_value_heads": 8,
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-05,
        "partial_rotary_factor": 0.5,
        "n_routed_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 1408,
    }

    dense_layers: int = 0

    @classmethod
    def read(cls, config: Settings, context: int | None = None) -> Self:
        experts = ExpertsConfig.read(
            config,
            "n_routed_experts",
            "moe_intermediate_size",
            shared_size=config.size("moe_intermediate_size") * config.get("n_shared_experts", int, 1),
            sigmoid=True,
            normalize=config.get("norm_topk_prob", bool, True),
            scale=config.positive("routed_scaling_factor", 1.0),
            groups=config.size("n_group", 1),
            kept_groups=config.size("topk_group", 1),
        )
        return replace(
            super().read(config, context),
            qkv_bias=config.get("attention_bias", bool, False),
            qk_norm=config.get("use_qk_norm", bool, False),
            experts=experts,
            dense_layers=config.get("first_k_dense_replace", int, 1),
        )

    def tidy(self, checkpoint: Checkpoint) -> None:
        super().tidy(checkpoint)
        # Layers for multi-token prediction follow the model's own, and have a projection that those lack.
        index = self.layers
        while f"model.layers.{index}.eh_proj.weight" in checkpoint:
            checkpoint.skip_matching(rf"model\.layers\.{index}\.")
            index += 1
        unstack_experts(checkpoint, self)

    def layer(self, loader: Loader, prefix: str, index: int) -> DecoderLayer:
        return Layer(loader, prefix, index, mlp=self.mlp(loader, f"{prefix}.mlp", index))

    def mlp(self, loader: Loader, name: str, index: int) -> Block:
        if index < self.dense_layers:
            return Mlp(loader, name)
        return MixtureOfExperts(loader, name, choice_bias="gate.e_score_correction_bias", shared="shared_experts")
