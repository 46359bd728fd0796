"""Ministral 3 and Devstral 2: Mistral, with queries that grow past the context that it was first trained on."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import NDArray

from draftwire.engine.models.family import DecoderLayer
from draftwire.engine.models.layers.attention import SelfAttention
from draftwire.engine.models.layers.layer import Layer
from draftwire.engine.models.layers.loader import Loader
from draftwire.engine.models.layers.rope import Rope, scaling, trained_positions
from draftwire.engine.models.mistral import Mistral
from draftwire.engine.weights.settings import Settings

_YARN = {
    "rope_type": "yarn",
    "rope_theta": 1e6,
    "factor": 16.0,
    "original_max_position_embeddings": 16384,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "llama_4_scaling_beta": 0.1,
}


def query_growth(positions: Sequence[int], growth: float, period: int) -> NDArray[np.float64]:
    """[positions, 1]."""
    return np.asarray(1 + growth * np.log1p(np.array(positions)[:, None] // period))


@dataclass(frozen=True)
class GrowingRope(Rope):
    growth: float = 0.0
    period: int = 1

    def rotations(self, positions: Sequence[int]) -> NDArray[np.float32]:
        return np.asarray(super().rotations(positions) * query_growth(positions, self.growth, self.period), np.float32)


class Ministral3(Mistral):
    own_rope_keys = ("llama_4_scaling_beta",)
    defaults = {
        **Mistral.defaults,
        "vocab_size": 131072,
        "num_hidden_layers": 34,
        "max_position_embeddings": 262144,
        "head_dim": 128,
        "rms_norm_eps": 1e-05,
        "sliding_window": None,
    }

    @classmethod
    def read(cls, config: Settings, context: int | None = None) -> Self:
        if not scaling(config)[0].values:
            config = config.updated({"rope_parameters": _YARN})
        model = super().read(config, context)
        growth = scaling(config)[0].get("llama_4_scaling_beta", float, 0.0)
        queries = GrowingRope(model.rope.frequencies, model.rope.magnitude, growth, trained_positions(config))
        return replace(model, other_ropes=(queries,))

    def layer(self, loader: Loader, prefix: str, index: int) -> DecoderLayer:
        attention = SelfAttention(loader, prefix, index, query_rotary=self.ropes.columns(1))
        return Layer(loader, prefix, index, attention=attention)
