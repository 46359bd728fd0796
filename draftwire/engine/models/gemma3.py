"""Gemma 3: as Gemma 2, with norms on queries and keys in place of the caps, and a second RoPE for the windows."""

from dataclasses import dataclass, replace
from typing import Self

from draftwire.engine.models.family import DecoderLayer
from draftwire.engine.models.gemma2 import Gemma2, GemmaLayer
from draftwire.engine.models.layers.attention import SelfAttention
from draftwire.engine.models.layers.config import read_layer_types, read_windows
from draftwire.engine.models.layers.loader import Loader
from draftwire.engine.models.layers.ops import Mask
from draftwire.engine.models.layers.rope import Rope, refuse_unknown_keys
from draftwire.engine.weights.settings import Settings


@dataclass(frozen=True)
class Gemma3(Gemma2):
    defaults = {
        **Gemma2.defaults,
        "vocab_size": 262208,
        "max_position_embeddings": 131072,
        "final_logit_softcapping": None,
        "rope_theta": 1000000.0,
        "rope_local_base_freq": 10000.0,
        "sliding_window_pattern": 6,
    }

    sliding: tuple[bool, ...] = ()

    @classmethod
    def read(cls, config: Settings, context: int | None = None) -> Self:
        ropes, period = config.section("rope_parameters"), config.size("sliding_window_pattern")
        if flat := min(ropes.values.keys() - {"full_attention", "sliding_attention"}, default=None):
            raise ropes.error(flat, "must be under full_attention or sliding_attention")
        full = config.updated({"rope_parameters": ropes.values.get("full_attention")})
        local = config.updated({
            "rope_parameters": ropes.values.get("sliding_attention"),
            "rope_scaling": None,
            "rope_theta": config.positive("rope_local_base_freq"),
        })  # fmt: skip
        model = super().read(full, context)
        refuse_unknown_keys(local)
        sliding = read_layer_types(config, "sliding_attention", lambda layer: (layer + 1) % period)
        return replace(
            model,
            windows=read_windows(config, sliding.__getitem__),
            qk_norm=True,
            other_ropes=(Rope.parse(local, model.head_size, context),),
            score_cap=0.0,
            sliding=sliding,
        )

    def layer(self, loader: Loader, prefix: str, index: int) -> DecoderLayer:
        attention = SelfAttention(
            loader, prefix, index, rope=int(self.sliding[index]), scale=self.score_scale, mask=Mask.IMAGE_FULL
        )
        return GemmaLayer(loader, prefix, attention)
