"""SmolLM3: Llama, with no RoPE in some layers, which may have a window instead."""

from dataclasses import dataclass, replace
from typing import Self

from draftwire.engine.models.family import DecoderLayer
from draftwire.engine.models.layers.attention import SelfAttention
from draftwire.engine.models.layers.config import read_windows
from draftwire.engine.models.layers.layer import Layer
from draftwire.engine.models.layers.loader import Loader
from draftwire.engine.models.layers.rope import NO_ROPE
from draftwire.engine.models.llama import Llama
from draftwire.engine.weights.settings import Settings


@dataclass(frozen=True)
class SmolLM3(Llama):
    defaults = {
        "vocab_size": 128256,
        "hidden_size": 2048,
        "intermediate_size": 11008,
        "num_hidden_layers": 36,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
        "max_position_embeddings": 32768,
        "rope_theta": 2000000.0,
        "tie_word_embeddings": True,
        "no_rope_layer_interval": 4,
    }

    rotated: tuple[bool, ...] = ()

    @classmethod
    def read(cls, config: Settings, context: int | None = None) -> Self:
        model, period = super().read(config, context), config.size("no_rope_layer_interval")
        # Despite its name, the list has a 1 for each layer that does have RoPE.
        rotated = config.ids("no_rope_layers") or [(layer + 1) % period for layer in range(model.layers)]
        if len(rotated) < model.layers:
            raise config.error("no_rope_layers", f"must have an entry for each of the {model.layers} layers")
        sliding = config.get("use_sliding_window", bool, False)
        windows = read_windows(config, lambda layer: sliding and not rotated[layer])
        return replace(model, windows=windows, other_ropes=(NO_ROPE,), rotated=tuple(map(bool, rotated)))

    def layer(self, loader: Loader, prefix: str, index: int) -> DecoderLayer:
        attention = SelfAttention(loader, prefix, index, rope=0 if self.rotated[index] else 1)
        return Layer(loader, prefix, index, attention=attention)
