"""Gemma 4: layers with a window and layers without have heads of their own sizes, and later layers may read the keys
and values of earlier ones. The small models have an embedding for each layer, and a large one has experts.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

from draftwire.engine.models.family import Body, DecoderLayer, Family
from draftwire.engine.models.gemma4_layers import Gemma4Attention, Gemma4Layer, LayerEmbeddings, Projection
from draftwire.engine.models.layers.cache.spec import Paged
from draftwire.engine.models.layers.config import ExpertsConfig, read_layer_types
from draftwire.engine.models.layers.experts import unstack_experts
from draftwire.engine.models.layers.loader import Loader, Split
from draftwire.engine.models.layers.ops import AttentionShape, Mask, Routing
from draftwire.engine.models.layers.rope import LongRope
from draftwire.engine.weights.checkpoint import Checkpoint
from draftwire.engine.weights.settings import Settings
from draftwire.errors import ConfigError

_KINDS = {True: "sliding_attention", False: "full_attention"}  # by whether a layer slides
_BY_LAYER = ("head_dim", "num_key_value_heads")


@dataclass(frozen=True)
class Gemma4(Family):
    """`kv_heads`, `head_size` and `rope` are those of the layers with a window. The others are called global."""

    defaults = {
        "vocab_size": 262144,
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "num_hidden_layers": 30,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "global_head_dim": 512,
        "max_position_embeddings": 131072,
        "sliding_window": 512,
        "tie_word_embeddings": True,
        "vocab_size_per_layer_input": 262144,
        "hidden_size_per_layer_input": 256,
        "rope_parameters": {
            "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
            "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
        },
    }

    global_kv_heads: int = 0
    global_head_size: int = 0
    global_keys_are_values: bool = False  # before their norms
    shared_layers: int = 0  # the last ones, which have no keys or values of their own
    shared_intermediate_size: int = 0  # of their MLPs
    layer_input_size: int = 0
    layer_input_vocab_size: int = 0

    @classmethod
    def read(cls, config: Settings, context: int | None = None) -> Self:
        if config.values.get("use_bidirectional_attention") not in (None, False, "vision"):
            raise config.error("use_bidirectional_attention", "makes this an embedding model, which writes no text")
        # transformers gives the last layer full attention, whatever the config says.
        sliding = (*read_layer_types(config, "sliding_attention", lambda layer: (layer + 1) % 6)[:-1], False)
        local = super().read(_of_kind(config, sliding, slides=True), context)
        full = super().read(_of_kind(config, sliding, slides=False), context)
        if isinstance(full.rope, LongRope):
            raise config.unsupported("rope_parameters.full_attention.rope_type", "'longrope' is not supported")
        bias = config.get("attention_bias", bool, False)
        doubles = config.get("use_double_wide_mlp", bool, False)
        model = replace(
            local,
            windows=tuple(config.size("sliding_window") * slides for slides in sliding),
            qkv_bias=bias,
            output_bias=bias,
            embedding_scale=local.hidden_size**0.5,
            logit_cap=config.get("final_logit_softcapping", float, 0.0),
            other_ropes=(full.rope,),
            global_kv_heads=full.kv_heads,
            global_head_size=full.head_size,
            global_keys_are_values=config.get("attention_k_eq_v", bool, False),
            shared_layers=_read_shared_layers(config, sliding),
            shared_intermediate_size=local.intermediate_size * (1 + doubles),
        )
        return model.with_further_blocks(config)

    def with_further_blocks(self, config: Settings) -> Self:
        """The experts, and the embeddings for each layer."""
        model = self
        if config.get("enable_moe_block", bool, False):
            count, chosen = config.size("num_experts"), config.size("top_k_experts")
            if chosen > count:
                raise config.error("top_k_experts", f"is {chosen}, more than there are to choose from")
            model = replace(model, experts=ExpertsConfig(count, config.size("moe_intermediate_size"), Routing(chosen)))
        if config.get("hidden_size_per_layer_input", int, 0):
            size, vocabulary = config.size("hidden_size_per_layer_input"), config.size("vocab_size_per_layer_input")
            if vocabulary < self.vocab_size:
                raise config.error("vocab_size_per_layer_input", f"must cover all {self.vocab_size} tokens")
            model = replace(model, layer_input_size=size, layer_input_vocab_size=vocabulary)
        return model

    @property
    def own_layers(self) -> int:
        """How many have keys and values of their own."""
        return self.layers - self.shared_layers

    def last_own_layer(self, *, slides: bool) -> int | None:
        """Of one kind: the layer whose keys and values the shared layers read, and an assistant too."""
        return max((index for index in range(self.own_layers) if bool(self.windows[index]) == slides), default=None)

    def cache_of(self, index: int) -> Paged:
        """The entry that a layer reads."""
        window = self.windows[index]
        owner = index if index < self.own_layers else self.last_own_layer(slides=bool(window))
        name = f"model.layers.{owner}.self_attn"
        if window:
            return Paged(name, self.kv_heads, self.head_size, window)
        return Paged(name, self.global_kv_heads, self.global_head_size)

    def keys_are_values(self, index: int) -> bool:
        return self.global_keys_are_values and not self.windows[index]

    def rotary(self, index: int) -> range:
        return self.ropes.columns(0 if self.windows[index] else 1)

    def layer(self, loader: Loader, prefix: str, index: int) -> DecoderLayer:
        cache, projection, width = self.cache_of(index), None, self.shared_intermediate_size
        if index < self.own_layers:
            projection = Projection(loader, loader.cache.add(cache), self.heads, self.keys_are_values(index))
            width = self.intermediate_size
        mask = Mask.IMAGE_FULL if cache.window else Mask.CAUSAL  # the tower says whether an image's rows use it
        attention = Gemma4Attention(
            loader, f"{prefix}.self_attn", cache, projection, rotary=self.rotary(index), mask=mask
        )
        columns = range(index * self.layer_input_size, (index + 1) * self.layer_input_size)
        return Gemma4Layer(loader, prefix, attention, width, columns)

    def body(self, loader: Loader) -> Body:
        if self.layer_input_size:
            layers = (self.layer(loader, f"model.layers.{index}", index) for index in range(self.layers))
            body: Body = LayerEmbeddings(loader, layers, self.layer_input_vocab_size, self.layer_input_size)
        else:
            body = super().body(loader)
        body.readers = self.shared_layers
        return body

    def tidy(self, checkpoint: Checkpoint) -> None:
        super().tidy(checkpoint)
        for index in range(self.own_layers, self.layers):  # published files have these, and nothing reads them
            checkpoint.skip_matching(rf"model\.layers\.{index}\.self_attn\.[kv]_(proj|norm)\.")
        if self.experts:
            unstack_experts(checkpoint, self)

    def further_shapes(self) -> tuple[object, ...]:
        return (AttentionShape(self.heads, self.global_kv_heads, self.global_head_size),)

    def splits(self) -> dict[str, Split]:
        splits = super().splits()
        for index in range(self.layers):
            prefix, cache = f"model.layers.{index}", self.cache_of(index)
            queries, keys = Split(self.heads, cache.size), Split(cache.heads, cache.size)
            own = {"q_proj": queries, "k_proj": keys, "v_proj": keys, "o_proj": queries._replace(by_input=True)}
            splits |= {f"{prefix}.self_attn.{module}": split for module, split in own.items()}
            if index >= self.own_layers:
                inner = Split(self.shared_intermediate_size)
                own = {"gate_proj": inner, "up_proj": inner, "down_proj": inner._replace(by_input=True)}
                splits |= {f"{prefix}.mlp.{module}": split for module, split in own.items()}
        return splits

    def shard(self, share: Callable[[int], int], ranks: int) -> Self:
        if self.global_kv_heads % ranks and ranks % self.global_kv_heads:
            heads = f"the {self.global_kv_heads} KV heads of the layers with full attention"
            raise ConfigError(f"--tensor-parallel-size {ranks} must divide {heads}, or be a multiple of them")
        return replace(
            super().shard(share, ranks),
            global_kv_heads=share(self.global_kv_heads),
            shared_intermediate_size=share(self.shared_intermediate_size),
        )


class Gemma4Unified(Gemma4):
    """The language model of the one that takes images and sound without encoders."""

    defaults = {**Gemma4.defaults, "max_position_embeddings": 262144, "sliding_window": 1024}

    def with_further_blocks(self, config: Settings) -> Self:
        return self


def _of_kind(config: Settings, sliding: tuple[bool, ...], *, slides: bool) -> Settings:
    """As the config of a model that has only one kind of layer."""
    ropes = config.section("rope_parameters")
    if flat := min(ropes.values.keys() - _KINDS.values(), default=None):
        raise ropes.error(flat, "must be under full_attention or sliding_attention")
    return config.updated({
        **_sizes_of_kind(config, sliding, slides=slides),
        "hidden_act": config.get("hidden_activation", str, "gelu_pytorch_tanh"),
        "rope_parameters": ropes.get(_KINDS[slides], dict, None if slides in sliding else {}),
        **dict.fromkeys(("per_layer_config", "use_bidirectional_attention", "rope_scaling")),
    })  # fmt: skip


def _sizes_of_kind(config: Settings, sliding: tuple[bool, ...], *, slides: bool) -> dict[str, int]:
    """Google's configs have keys of their own for the global layers. transformers saves a section for each layer."""
    usual = {key: config.size(key) for key in _BY_LAYER}
    if config.optional("per_layer_config", dict) is None:
        if slides:
            return usual
        usual["head_dim"] = config.size("global_head_dim")
        if config.get("attention_k_eq_v", bool, False) and "num_global_key_value_heads" in config:
            usual["num_key_value_heads"] = config.size("num_global_key_value_heads")
        return usual
    by_layer, sizes = config.section("per_layer_config"), [usual] * len(sliding)
    for layer in by_layer.values:
        if not (layer.isdecimal() and len(layer) < 10 and int(layer) < len(sliding)):
            raise by_layer.error(layer, f"is not the number of one of the {len(sliding)} layers")
        own = by_layer.section(layer)
        if other := min(own.values.keys() - _BY_LAYER, default=None):
            raise own.unsupported(other, "is not supported for a single layer")
        sizes[int(layer)] = {key: own.size(key, usual[key]) for key in _BY_LAYER}
    of_kind = [own for own, each in zip(sizes, sliding, strict=True) if each == slides] or [usual]
    if any(own != of_kind[0] for own in of_kind):
        raise config.unsupported("per_layer_config", f"must give all the layers with {_KINDS[slides]} the same sizes")
    return of_kind[0]


def _read_shared_layers(config: Settings, sliding: tuple[bool, ...]) -> int:
    shared = config.get("num_kv_shared_layers", int, 0)
    if not 0 <= shared < len(sliding) or set(sliding[: len(sliding) - shared]) != set(sliding):
        raise config.error("num_kv_shared_layers", f"is {shared}, but each kind of layer needs one with its own keys")
    return shared
