"""The shape of a decoder, read from a transformers config.json."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, Self

from draftwire.engine.models.layers.ops import SILU, Activation, Routing
from draftwire.engine.models.layers.rope import Rope, Ropes, context_length
from draftwire.engine.weights.settings import Settings

_GELU = Activation("gelu_tanh")
_ACTIVATIONS = {"silu": SILU, "swish": SILU, "gelu_pytorch_tanh": _GELU, "gelu_new": _GELU}


@dataclass(frozen=True)
class ExpertsConfig:
    count: int
    intermediate_size: int
    routing: Routing
    shared_size: int = 0  # of the MLP that every row passes through besides

    @classmethod
    def read(cls, config: Settings, count_key: str, size_key: str, shared_size: int = 0, **routing: float) -> Self:
        """`routing` holds fields of `Routing`."""
        # transformers takes this name for any family's own, and may save it in that one's place.
        count = config.size("num_local_experts", config.size(count_key))
        rule = Routing(config.size("num_experts_per_tok"), **routing)  # type: ignore[arg-type]
        group = count // rule.groups
        if count % rule.groups or (rule.kept_groups < rule.groups and group < 2):
            raise config.error("n_group", f"must divide the {count} experts into groups of two or more")
        if rule.chosen > group * min(rule.kept_groups, rule.groups):
            raise config.error("num_experts_per_tok", f"is {rule.chosen}, more than there are to choose from")
        return cls(count, config.size(size_key), rule, shared_size)


@dataclass(frozen=True)
class DecoderConfig:
    partial_rotary: ClassVar[bool] = False  # whether `partial_rotary_factor` is obeyed

    vocab_size: int
    hidden_size: int
    intermediate_size: int
    heads: int
    kv_heads: int
    head_size: int
    windows: tuple[int, ...]  # for each layer, how many positions a row sees; 0 is all
    eps: float
    rope: Rope
    tied: bool
    max_positions: int

    # Whether these tensors must be there. None leaves it to the checkpoint, as a draft head's config does.
    qkv_bias: bool | None = None
    output_bias: bool | None = None
    mlp_bias: bool | None = None
    qk_norm: bool | None = None

    activation: Activation = SILU
    norm_offset: float = 0.0  # added to every norm's weights
    embedding_scale: float = 1.0
    logit_scale: float = 1.0
    logit_cap: float = 0.0
    other_ropes: tuple[Rope, ...] = ()
    experts: ExpertsConfig | None = None

    @property
    def layers(self) -> int:
        return len(self.windows)

    @property
    def ropes(self) -> Ropes:
        return Ropes((self.rope, *self.other_ropes))

    def further_shapes(self) -> tuple[object, ...]:
        """Those of the operations that the fields above do not describe, at which a GPU's kernels are checked."""
        return ()

    @classmethod
    def read(cls, config: Settings, context: int | None = None) -> Self:
        """The fields that all families spell alike."""
        activation = config.get("hidden_act", str, "silu")
        if activation not in _ACTIVATIONS:
            raise config.unsupported("hidden_act", f"'{activation}' is not one of {', '.join(_ACTIVATIONS)}")
        hidden_size, heads = config.size("hidden_size"), config.size("num_attention_heads")
        kv_heads = config.size("num_key_value_heads", heads)
        if heads % kv_heads:
            raise config.error("num_key_value_heads", f"{kv_heads} does not divide the {heads} attention heads")
        head_size = config.size("head_dim", hidden_size // heads)
        if head_size % 2 or head_size > 1024:
            raise config.error("head_dim", f"must be even and at most 1024, not {head_size}")
        return cls(
            vocab_size=config.size("vocab_size"),
            hidden_size=hidden_size,
            intermediate_size=config.size("intermediate_size"),
            heads=heads,
            kv_heads=kv_heads,
            head_size=head_size,
            windows=read_windows(config),
            eps=config.positive("rms_norm_eps", 1e-6),
            rope=Rope.parse(config, head_size, context, partial=cls.partial_rotary),
            tied=config.get("tie_word_embeddings", bool, False),
            max_positions=context_length(config),
            activation=_ACTIVATIONS[activation],
        )


def read_layer_types(config: Settings, kind: str, default: Callable[[int], object]) -> tuple[bool, ...]:
    """For each layer, whether it is of this kind and not full attention. Without `layer_types`, `default` says."""
    layers, kinds = config.size("num_hidden_layers"), config.get("layer_types", list, [])
    if not kinds:
        return tuple(bool(default(layer)) for layer in range(layers))
    if len(kinds) < layers or any(each not in ("full_attention", kind) for each in kinds):
        raise config.unsupported("layer_types", f"must say full_attention or {kind} for {layers} layers")
    return tuple(each == kind for each in kinds[:layers])


def read_windows(config: Settings, slides: Callable[[int], object] = lambda layer: False) -> tuple[int, ...]:
    window = config.size("sliding_window") if config.get("sliding_window", int, 0) else 0
    return tuple(window * sliding for sliding in read_layer_types(config, "sliding_attention", slides))
