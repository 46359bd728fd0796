"""What a model family says: how its config reads, how its tensors are named and split, and what one layer does."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Protocol, Self

import torch

from draftwire.engine.models.layers.cache.layout import Layout
from draftwire.engine.models.layers.config import DecoderConfig
from draftwire.engine.models.layers.layer import Layer
from draftwire.engine.models.layers.loader import Loader, Split
from draftwire.engine.models.layers.ops import Ops, Rows
from draftwire.engine.models.layers.rope import refuse_unknown_keys
from draftwire.engine.weights.checkpoint import Checkpoint
from draftwire.engine.weights.names import EMBEDDING as EMBEDDING
from draftwire.engine.weights.names import HEAD as HEAD
from draftwire.engine.weights.names import OTHER_PARTS as OTHER_PARTS
from draftwire.engine.weights.settings import Settings

# Where the language model is inside one that also takes images.
_WRAPPED = {r"^language_model\.(model\.|lm_head\.)": r"\1", r"^model\.(language|text)_model\.": "model."}
_EMBEDDINGS = ("backbone.embeddings.weight", "model.embeddings.weight")  # Nemotron's names


class DecoderLayer(Protocol):
    def __call__(self, ops: Ops[Rows], x: Rows) -> Rows: ...


class Body:
    """All between a model's embedding and its head. A family that does more there than run layers has a subclass."""

    readers = 0  # how many of the last layers write to no cache, and so need not run for most of a prompt

    def __init__(self, loader: Loader, layers: Sequence[Callable[..., Any]]) -> None:
        self.layers = layers
        self._norm = loader.norm("model.norm")

    def look_up(self, tokens: Sequence[int], layout: Layout) -> Sequence[torch.Tensor]:
        """Further [rows, width] inputs that follow from the tokens, such as embeddings of their own for the layers."""
        return ()

    def enter(self, ops: Ops[Rows], x: Rows, *looked_up: Rows) -> Sequence[Rows]:
        """From the embeddings: the first layer's input, and then what each layer is given after its own."""
        return x, *looked_up

    def tap(self, ops: Ops[Rows], x: Rows) -> Rows:
        """What a draft head gets of a layer's input or output, which is as wide as an embedding."""
        return x

    def leave(self, ops: Ops[Rows], x: Rows) -> Rows:
        return ops.norm(x, self._norm)


@dataclass(frozen=True)
class Family(DecoderConfig):
    """A config that knows its model. As it stands, that is Llama's without any bias."""

    defaults: ClassVar[Mapping[str, Any]] = {}  # for what a config leaves out, as transformers has them
    own_rope_keys: ClassVar[tuple[str, ...]] = ()

    @classmethod
    def of(cls, config: DecoderConfig) -> "Family":
        return config if isinstance(config, Family) else Family(**vars(config))

    @classmethod
    def read(cls, config: Settings, context: int | None = None) -> Self:
        for key, causal in (("is_causal", True), ("use_bidirectional_attention", False)):
            if config.get(key, bool, causal) != causal:
                raise config.error(key, "makes this an embedding model, which writes no text")
        if config.values.get("per_layer_config"):
            raise config.unsupported("per_layer_config", "is not supported")
        model = super().read(config, context)
        refuse_unknown_keys(config, cls.own_rope_keys)
        return replace(model, qkv_bias=False, output_bias=False, mlp_bias=False, qk_norm=False)

    def layer(self, loader: Loader, prefix: str, index: int) -> DecoderLayer:
        return Layer(loader, prefix, index)

    def body(self, loader: Loader) -> Body:
        return Body(loader, [self.layer(loader, f"model.layers.{index}", index) for index in range(self.layers)])

    def tidy(self, checkpoint: Checkpoint) -> None:
        """Bring the stored tensors to the names that the layers load, and skip those that are of no use here."""
        unwrap(checkpoint)
        if self.tied and EMBEDDING not in checkpoint:  # safetensors' save_model keeps only one name of a shared tensor
            checkpoint.rename(rf"^{HEAD}$", EMBEDDING)

    def splits(self) -> dict[str, Split]:
        """By a module's name, or its end with numbers left out; the longest match counts. The others stay whole."""
        queries, keys = Split(self.heads, self.head_size), Split(self.kv_heads, self.head_size)
        splits = {"q_proj": queries, "k_proj": keys, "v_proj": keys, "o_proj": queries._replace(by_input=True)}
        widths = {"": self.intermediate_size}
        if self.experts:
            widths["experts."] = self.experts.intermediate_size
            widths["shared_expert."] = widths["shared_experts."] = self.experts.shared_size
        for parent, width in widths.items():
            splits[f"{parent}gate_proj"] = splits[f"{parent}up_proj"] = Split(width)
            splits[f"{parent}down_proj"] = Split(width, by_input=True)
        return splits

    def shard(self, share: Callable[[int], int], ranks: int) -> Self:
        """As one rank sees it. `share` gives how many of some units that rank has."""
        experts = self.experts and replace(
            self.experts,
            intermediate_size=share(self.experts.intermediate_size),
            shared_size=self.experts.shared_size and share(self.experts.shared_size),
        )
        heads, kv_heads, inner = share(self.heads), share(self.kv_heads), share(self.intermediate_size)
        return replace(self, heads=heads, kv_heads=kv_heads, intermediate_size=inner, experts=experts)


def unwrap(checkpoint: Checkpoint) -> None:
    """Leave the language model alone, under the names that it has on its own."""
    checkpoint.skip_matching(OTHER_PARTS)
    for pattern, replacement in _WRAPPED.items():
        checkpoint.rename(pattern, replacement)
    checkpoint.rename(f"^({'|'.join(_EMBEDDINGS)})$", EMBEDDING)


def stored_names(name: str) -> tuple[str, ...]:
    """What a tensor may be called before `unwrap`."""
    inside = (name.replace("model.", f"model.{kind}_model.", 1) for kind in ("language", "text"))
    wrapped = name, f"language_model.{name}", *inside
    return wrapped + _EMBEDDINGS if name == EMBEDDING else wrapped
