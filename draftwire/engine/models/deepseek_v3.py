"""DeepSeek V3 and Kimi K2: GLM's experts, with latent attention."""

import math
from dataclasses import dataclass, field, replace
from typing import Self

from draftwire.engine.models.family import DecoderLayer
from draftwire.engine.models.glm4_moe import Glm4Moe
from draftwire.engine.models.layers.latent_attention import LatentAttention, LatentConfig
from draftwire.engine.models.layers.layer import Layer
from draftwire.engine.models.layers.loader import Loader, Split
from draftwire.engine.models.layers.ops import AttentionShape
from draftwire.engine.models.layers.rope import scaling, scaling_key
from draftwire.engine.weights.checkpoint import Checkpoint
from draftwire.engine.weights.settings import Settings

_FIXED = {"topk_method": "noaux_tc", "scoring_func": "sigmoid", "moe_layer_freq": 1}
_LARGEST_LATENT = 1024


@dataclass(frozen=True)
class DeepseekV3(Glm4Moe):
    defaults = {
        "vocab_size": 129280,
        "hidden_size": 7168,
        "intermediate_size": 18432,
        "num_hidden_layers": 61,
        "num_attention_heads": 128,
        "max_position_embeddings": 4096,
        "n_routed_experts": 256,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 2048,
        "routed_scaling_factor": 2.5,
        "n_group": 8,
        "topk_group": 4,
        "first_k_dense_replace": 3,
        "kv_lora_rank": 512,
        "q_lora_rank": 1536,
        "qk_rope_head_dim": 64,
        "qk_nope_head_dim": 128,
        "v_head_dim": 128,
    }

    latent: LatentConfig = field(default_factory=LatentConfig)

    @classmethod
    def read(cls, config: Settings, context: int | None = None) -> Self:
        for key, value in _FIXED.items():
            if config.values.get(key, value) != value:
                raise config.unsupported(key, f"must be {value}")
        latent = _read_latent(config)
        # To the rest of the config, a head is the part that RoPE turns.
        rope = scaling(config)[0].values | {"partial_rotary_factor": 1.0}
        head = {"head_dim": latent.rotated, "num_key_value_heads": None, scaling_key(config): rope}
        model = super().read(config.updated(head), context)
        return replace(model, output_bias=model.qkv_bias, latent=latent)

    def further_shapes(self) -> tuple[object, ...]:
        return (AttentionShape(self.heads, 1, self.latent.cached, has_values=False),)

    def tidy(self, checkpoint: Checkpoint) -> None:
        super().tidy(checkpoint)
        for index in range(self.layers):
            self.latent.put_rotated_first(checkpoint, f"model.layers.{index}.self_attn")

    def splits(self) -> dict[str, Split]:
        return super().splits() | self.latent.splits(self.heads)

    def layer(self, loader: Loader, prefix: str, index: int) -> DecoderLayer:
        attention = LatentAttention(loader, f"{prefix}.self_attn", self.latent)
        return Layer(loader, prefix, index, attention=attention, mlp=self.mlp(loader, f"{prefix}.mlp", index))


def _read_latent(config: Settings) -> LatentConfig:
    rotated, unrotated = config.size("qk_rope_head_dim"), config.size("qk_nope_head_dim")
    if rotated + config.size("kv_lora_rank") > _LARGEST_LATENT:
        raise config.unsupported("kv_lora_rank", f"and qk_rope_head_dim must add up to at most {_LARGEST_LATENT}")
    rope, kind = scaling(config)
    gain = 1.0  # YaRN's, which this family gives the whole head and not only the turned part
    if kind != "default":
        gain += 0.1 * rope.get("mscale_all_dim", float, 0.0) * math.log(max(rope.positive("factor", 1.0), 1))
    return LatentConfig(
        rank=config.size("kv_lora_rank"),
        query_rank=config.size("q_lora_rank") if "q_lora_rank" in config else 0,
        rotated=rotated,
        unrotated=unrotated,
        value_size=config.size("v_head_dim"),
        scale=gain**2 / math.sqrt(rotated + unrotated),
        interleaved=config.get("rope_interleave", bool, True),
    )
