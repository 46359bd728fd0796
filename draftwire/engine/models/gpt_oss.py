"""gpt-oss: attention sinks, a window in every other layer, and biased experts with a clamped gate."""

from dataclasses import replace
from functools import partial
from typing import Self

import torch

from draftwire.engine.models.family import DecoderLayer, Family
from draftwire.engine.models.layers.attention import SelfAttention
from draftwire.engine.models.layers.config import ExpertsConfig, read_windows
from draftwire.engine.models.layers.experts import MixtureOfExperts
from draftwire.engine.models.layers.layer import Layer
from draftwire.engine.models.layers.loader import Loader, Split
from draftwire.engine.models.layers.ops import Activation
from draftwire.engine.models.layers.rope import scaling
from draftwire.engine.weights.checkpoint import Checkpoint
from draftwire.engine.weights.settings import Settings

_YARN = {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 4096, "truncate": False}


class GptOss(Family):
    defaults = {
        "vocab_size": 201088,
        "hidden_size": 2880,
        "intermediate_size": 2880,
        "num_hidden_layers": 36,
        "num_attention_heads": 64,
        "num_key_value_heads": 8,
        "max_position_embeddings": 131072,
        "head_dim": 64,
        "rms_norm_eps": 1e-05,
        "rope_theta": 150000.0,
        "sliding_window": 128,
        "num_experts": 128,
        "num_experts_per_tok": 4,
    }

    @classmethod
    def read(cls, config: Settings, context: int | None = None) -> Self:
        if not scaling(config)[0].values:
            config = config.updated({"rope_parameters": _YARN})
        bias = config.get("attention_bias", bool, True)
        alpha, limit = config.positive("swiglu_alpha", 1.702), config.positive("swiglu_limit", 7.0)
        return replace(
            super().read(config, context),
            windows=read_windows(config, lambda layer: layer % 2 == 0),
            qkv_bias=bias,
            output_bias=bias,
            mlp_bias=True,
            activation=Activation("clamped_silu", alpha, limit),
            experts=ExpertsConfig.read(config, "num_experts", "intermediate_size"),
        )

    def tidy(self, checkpoint: Checkpoint) -> None:
        """A layer's experts are stored together, inputs first, with their gates and ups taking turns."""
        super().tidy(checkpoint)
        assert self.experts
        count, hidden, width = self.experts.count, self.hidden_size, self.experts.intermediate_size
        stacks = {
            "gate_up_proj": (hidden, 2 * width, {"gate_proj": slice(0, None, 2), "up_proj": slice(1, None, 2)}),
            "down_proj": (width, hidden, {"down_proj": slice(None)}),
        }
        for layer in range(self.layers):
            name = f"model.layers.{layer}.mlp.experts"
            for stack, (inputs, outputs, parts) in stacks.items():
                views = {
                    f"{name}.{e}.{part}": partial(_outputs, e, own) for e in range(count) for part, own in parts.items()
                }
                weights = {f"{module}.weight": view for module, view in views.items()}
                biases = {f"{module}.bias": view for module, view in views.items()}
                if f"{name}.0.down_proj.weight" not in checkpoint:  # a quantized format has taken them apart itself
                    checkpoint.split(f"{name}.{stack}", (count, inputs, outputs), weights)
                if f"{name}.0.down_proj.bias" not in checkpoint:
                    checkpoint.split(f"{name}.{stack}_bias", (count, outputs), biases)

    def splits(self) -> dict[str, Split]:
        return super().splits() | {"sinks": Split(self.heads)}

    def layer(self, loader: Loader, prefix: str, index: int) -> DecoderLayer:
        attention = SelfAttention(loader, prefix, index, sinks=loader.floats(f"{prefix}.self_attn.sinks", self.heads))
        experts = MixtureOfExperts(loader, f"{prefix}.mlp", router="router")
        return Layer(loader, prefix, index, attention=attention, mlp=experts)


def _outputs(expert: int, outputs: slice, stack: torch.Tensor) -> torch.Tensor:
    return stack[expert, ..., outputs].t()
