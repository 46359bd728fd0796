"""Mistral Small 4: DeepSeek V3 with a softmax for a router, and with Ministral 3's growing queries."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch

from draftwire.engine.models.deepseek_v3 import DeepseekV3
from draftwire.engine.models.family import Body
from draftwire.engine.models.layers.cache.layout import Layout
from draftwire.engine.models.layers.experts import MixtureOfExperts
from draftwire.engine.models.layers.latent_attention import LatentAttention
from draftwire.engine.models.layers.layer import Block
from draftwire.engine.models.layers.loader import Loader
from draftwire.engine.models.layers.mlp import Mlp
from draftwire.engine.models.layers.ops import Ops, Rows
from draftwire.engine.models.layers.rope import scaling, trained_positions
from draftwire.engine.models.ministral3 import query_growth
from draftwire.engine.weights.settings import Settings

_YARN = {
    "rope_type": "yarn",
    "factor": 128.0,
    "original_max_position_embeddings": 8192,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "llama_4_scaling_beta": 0.1,
}


@dataclass(frozen=True)
class Mistral4(DeepseekV3):
    own_rope_keys = ("llama_4_scaling_beta",)
    defaults = {
        **DeepseekV3.defaults,
        "vocab_size": 131072,
        "hidden_size": 4096,
        "intermediate_size": 12288,
        "num_hidden_layers": 36,
        "num_attention_heads": 32,
        "max_position_embeddings": 1048576,
        "n_routed_experts": 128,
        "num_experts_per_tok": 4,
        "routed_scaling_factor": 1.0,
        "n_group": 1,
        "topk_group": 1,
        "first_k_dense_replace": 0,
        "kv_lora_rank": 256,
        "q_lora_rank": 1024,
        "qk_nope_head_dim": 64,
    }

    growth: float = 0.0
    period: int = 1

    @classmethod
    def read(cls, config: Settings, context: int | None = None) -> Self:
        if not scaling(config)[0].values:
            config = config.updated({"rope_parameters": _YARN})
        model = super().read(config, context)
        assert model.experts
        routing = replace(model.experts.routing, sigmoid=False)
        if routing.kept_groups < routing.groups:
            raise config.unsupported("topk_group", "must keep all the groups")
        growth = scaling(config)[0].get("llama_4_scaling_beta", float, 0.0)
        experts = replace(model.experts, routing=routing)
        return replace(model, experts=experts, growth=growth, period=trained_positions(config))

    def body(self, loader: Loader) -> Body:
        return _Body(loader, self)

    def mlp(self, loader: Loader, name: str, index: int) -> Block:
        if index < self.dense_layers:
            return Mlp(loader, name)
        return MixtureOfExperts(loader, name, shared="shared_experts")


class _Layer:
    def __init__(self, loader: Loader, model: Mistral4, index: int) -> None:
        prefix = f"model.layers.{index}"
        self._input_norm = loader.norm(f"{prefix}.input_layernorm")
        self._attention = LatentAttention(loader, f"{prefix}.self_attn", model.latent)
        self._mlp_norm = loader.norm(f"{prefix}.post_attention_layernorm")
        self._mlp = model.mlp(loader, f"{prefix}.mlp", index)

    def __call__(self, ops: Ops[Rows], x: Rows, growth: Rows) -> Rows:
        x = self._attention(ops, ops.norm(x, self._input_norm), x, growth)
        return self._mlp(ops, ops.norm(x, self._mlp_norm), x)


class _Body(Body):
    def __init__(self, loader: Loader, model: Mistral4) -> None:
        super().__init__(loader, [_Layer(loader, model, index) for index in range(model.layers)])
        self._model = model
        self._activations = loader.backend.activations

    def look_up(self, tokens: Sequence[int], layout: Layout) -> Sequence[torch.Tensor]:
        factors = query_growth(layout.positions, self._model.growth, self._model.period)
        return [self._activations(torch.from_numpy(factors).float())]
