"""Nemotron-H and Nemotron 3: each layer is one block, of Mamba-2, of attention without RoPE, an MLP or experts."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from operator import itemgetter
from typing import Self

from draftwire.engine.models.family import DecoderLayer, Family
from draftwire.engine.models.layers.attention import SelfAttention
from draftwire.engine.models.layers.config import ExpertsConfig
from draftwire.engine.models.layers.layer import Block
from draftwire.engine.models.layers.linear_attention import linear_splits, shard_linear
from draftwire.engine.models.layers.loader import Loader, Split
from draftwire.engine.models.layers.mamba import Mamba2, split_mamba
from draftwire.engine.models.layers.mlp import block_output
from draftwire.engine.models.layers.ops import DeltaShape, Experts, Ops, Rows
from draftwire.engine.models.layers.rope import NO_ROPE
from draftwire.engine.weights.checkpoint import Checkpoint, View
from draftwire.engine.weights.settings import Settings

# The letters of `hybrid_override_pattern`, and the words that `layers_block_type` has for them.
MAMBA, ATTENTION, MLP, EXPERTS = "M*-E"
_LETTERS = {
    **dict.fromkeys(("mamba", "linear_attention"), MAMBA),
    **dict.fromkeys(("attention", "full_attention"), ATTENTION),
    "mlp": MLP,
    "moe": EXPERTS,
}
_MODULES = {MAMBA: "mixer", ATTENTION: "self_attn", MLP: "mlp", EXPERTS: "mlp"}
_FIXED: dict[str, object] = {
    "mlp_hidden_act": "relu2",
    "mamba_hidden_act": "silu",
    "use_conv_bias": True,
    "use_bias": False,
    "mlp_bias": False,
    "block_configs": [],  # which gives each layer sizes of its own
}
_NO_LIMITS: tuple[object, ...] = ([], [0, math.inf], [0, 1e308], [0, {"__float__": "Infinity"}])
_OLD_KEYS = {"mamba_n_groups": "n_groups", "mamba_d_conv": "conv_kernel", "mamba_dt_limit": "time_step_limit"}


@dataclass(frozen=True)
class NemotronH(Family):
    defaults = {
        "vocab_size": 131072,
        "hidden_size": 4096,
        "intermediate_size": 21504,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "max_position_embeddings": 4096,
        "layer_norm_epsilon": 1e-5,
        "hybrid_override_pattern": "ME*-",
        "ssm_state_size": 128,
        "mamba_num_heads": 128,
        "mamba_head_dim": 64,
        "n_groups": 8,
        "conv_kernel": 4,
        "n_routed_experts": 8,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 7688,
        "moe_shared_expert_intermediate_size": 7688,
    }

    pattern: str = ""
    mamba: DeltaShape | None = None
    latent_size: int = 0  # of the experts' inputs and outputs, if those are narrower than the hidden size

    @classmethod
    def read(cls, config: Settings, context: int | None = None) -> Self:
        config = config.updated({new: config.values[old] for old, new in _OLD_KEYS.items() if old in config})
        for key, value in _FIXED.items():
            if config.get(key, type(value), value) != value:
                raise config.unsupported(key, "is not supported")
        pattern = _read_pattern(config)
        usual = {"num_hidden_layers": len(pattern), "layer_types": None, "sliding_window": None}
        return replace(
            super().read(config.updated(usual), context),
            eps=config.positive("layer_norm_epsilon"),
            rope=NO_ROPE,
            pattern=pattern,
            mamba=_read_mamba(config) if MAMBA in pattern else None,
            experts=_read_experts(config) if EXPERTS in pattern else None,
            latent_size=config.get("moe_latent_size", int, 0),
        )

    def further_shapes(self) -> tuple[object, ...]:
        return (self.mamba,) if self.mamba else ()

    def tidy(self, checkpoint: Checkpoint) -> None:
        checkpoint.rename(r"^backbone\.", "model.")
        checkpoint.rename(r"^model\.norm_f\.", "model.norm.")
        checkpoint.rename(r"^(model\.layers\.\d+)\.norm\.", r"\1.input_layernorm.")
        super().tidy(checkpoint)
        for letter, module in _MODULES.items():
            numbers = "|".join(str(index) for index, own in enumerate(self.pattern) if own == letter)
            checkpoint.rename(rf"^(model\.layers\.(?:{numbers}))\.mixer\.", rf"\1.{module}.")
        for index, letter in enumerate(self.pattern):
            if self.mamba and letter == MAMBA:
                split_mamba(checkpoint, f"model.layers.{index}.mixer", self.mamba, self.hidden_size)
        for name in [name for name in checkpoint.shapes if name.endswith((".experts.up_proj", ".experts.down_proj"))]:
            experts, _, part = name.rpartition(".")
            count = checkpoint.shape(name)[0]
            parts: dict[str, View] = {f"{experts}.{each}.{part}.weight": itemgetter(each) for each in range(count)}
            checkpoint.split(name, checkpoint.shape(name), parts)

    def splits(self) -> dict[str, Split]:
        if not (shape := self.mamba):
            return super().splits()
        own = {"D": Split(shape.value_heads), "mixer.norm": Split(shape.value_heads, shape.value_size)}
        return super().splits() | linear_splits(shape) | own

    def shard(self, share: Callable[[int], int], ranks: int) -> Self:
        return replace(super().shard(share, ranks), mamba=self.mamba and shard_linear(self.mamba, share, ranks))

    def layer(self, loader: Loader, prefix: str, index: int) -> DecoderLayer:
        letter = self.pattern[index]
        if self.mamba and letter == MAMBA:
            block: Block = Mamba2(loader, f"{prefix}.mixer", self.mamba)
        elif letter == ATTENTION:
            block = SelfAttention(loader, prefix, index)
        elif letter == MLP:
            block = _SquaredMlp(loader, f"{prefix}.mlp", self.hidden_size, self.intermediate_size)
        else:
            block = _SquaredExperts(loader, f"{prefix}.mlp", self.latent_size)
        norm = loader.norm(f"{prefix}.input_layernorm")
        return lambda ops, x: block(ops, ops.norm(x, norm), x)


def _read_pattern(config: Settings) -> str:
    words = config.get("layers_block_type", list, [])
    key = "layers_block_type" if words else "hybrid_override_pattern"
    pattern = "".join(_LETTERS.get(str(word), "?") for word in words) or config.get(key, str)
    if not pattern or not set(pattern) <= _MODULES.keys():
        raise config.unsupported(key, "must give each layer as Mamba, attention, an MLP or experts")
    return pattern


def _read_mamba(config: Settings) -> DeltaShape:
    if config.get("time_step_limit", list, []) not in _NO_LIMITS:
        raise config.unsupported("time_step_limit", "is not supported")
    keys = "n_groups", "mamba_num_heads", "ssm_state_size", "mamba_head_dim", "conv_kernel"
    groups, heads, state_size, head_size, taps = map(config.size, keys)
    if heads % groups:
        raise config.error("n_groups", f"must divide Mamba's {heads} heads")
    return DeltaShape(groups, heads, state_size, head_size, taps, is_mamba=True)


def _read_experts(config: Settings) -> ExpertsConfig:
    return ExpertsConfig.read(
        config,
        "n_routed_experts",
        "moe_intermediate_size",
        config.size("moe_shared_expert_intermediate_size"),
        sigmoid=True,
        normalize=config.get("norm_topk_prob", bool, True),
        scale=config.positive("routed_scaling_factor", 1.0),
        groups=config.size("n_group", 1),
        kept_groups=config.size("topk_group", 1),
    )


class _SquaredMlp:
    """It has no gate: its activation is the square of a ReLU."""

    def __init__(self, loader: Loader, name: str, hidden: int, width: int) -> None:
        self.up = loader.matrix({f"{name}.up_proj": width}, hidden, bias=False)
        self.down = loader.matrix({f"{name}.down_proj": hidden}, width, bias=False)

    def __call__(self, ops: Ops[Rows], x: Rows, residual: Rows | None = None) -> Rows:
        return block_output(ops, self.activated(ops, x), self.down, residual)

    def activated(self, ops: Ops[Rows], x: Rows) -> Rows:
        inner = ops.linear(x, self.up)
        return ops.gate(inner, inner, "relu")


class _SquaredExperts:
    def __init__(self, loader: Loader, name: str, latent: int) -> None:
        config, hidden = loader.config.experts, loader.config.hidden_size
        assert config
        self._router = loader.exact_matrix({f"{name}.gate": config.count}, hidden)
        names = [f"{name}.experts.{index}" for index in range(config.count)]
        mlps = [_SquaredMlp(loader, each, latent or hidden, config.intermediate_size) for each in names]
        bias = loader.floats(f"{name}.gate.e_score_correction_bias", config.count)
        self._experts = Experts([mlp.up for mlp in mlps], [mlp.down for mlp in mlps], config.routing, bias)
        self._shared = _SquaredMlp(loader, f"{name}.shared_experts", hidden, config.shared_size)
        self._narrow = loader.matrix({f"{name}.fc1_latent_proj": latent}, hidden, bias=False) if latent else None
        self._widen = loader.matrix({f"{name}.fc2_latent_proj": hidden}, latent, bias=False) if latent else None

    def __call__(self, ops: Ops[Rows], x: Rows, residual: Rows | None = None) -> Rows:
        logits = ops.linear(x, self._router)
        if self._narrow:
            routed = ops.linear(ops.experts(ops.linear(x, self._narrow), logits, self._experts), self._widen)
        else:
            routed = ops.experts(x, logits, self._experts)
        result = ops.reduce(ops.add(routed, ops.linear(self._shared.activated(ops, x), self._shared.down)))
        return result if residual is None else ops.add(residual, result)
