"""Qwen3.5: linear attention in most layers, and in the others attention with a gate on its output."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

from draftwire.engine.models.family import DecoderLayer, Family
from draftwire.engine.models.layers.attention import SelfAttention
from draftwire.engine.models.layers.config import read_layer_types
from draftwire.engine.models.layers.layer import Block, Layer
from draftwire.engine.models.layers.linear_attention import GatedDeltaNet, linear_splits, shard_linear
from draftwire.engine.models.layers.loader import Loader, Split
from draftwire.engine.models.layers.mlp import Mlp
from draftwire.engine.models.layers.ops import DeltaShape, Ops, Rows
from draftwire.engine.weights.checkpoint import Checkpoint, View, stacked_rows
from draftwire.engine.weights.settings import Settings


@dataclass(frozen=True)
class Qwen35(Family):
    partial_rotary = True
    defaults = {
        "vocab_size": 248320,
        "hidden_size": 4096,
        "intermediate_size": 12288,
        "num_hidden_layers": 32,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
        "max_position_embeddings": 32768,
        "head_dim": 256,
        "partial_rotary_factor": 0.25,
        "full_attention_interval": 4,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 32,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_conv_kernel_dim": 4,
    }

    linear: tuple[bool, ...] = ()
    delta: DeltaShape | None = None  # if any layer is linear

    @classmethod
    def read(cls, config: Settings, context: int | None = None) -> Self:
        period = config.size("full_attention_interval")
        linear = read_layer_types(config, "linear_attention", lambda layer: (layer + 1) % period)
        keys = "num_key_heads", "num_value_heads", "key_head_dim", "value_head_dim", "conv_kernel_dim"
        key_heads, value_heads, key_size, value_size, taps = (config.size(f"linear_{key}") for key in keys)
        shape = DeltaShape(key_heads, value_heads, key_size, value_size, taps)
        if shape.value_heads % shape.key_heads:
            raise config.error("linear_num_key_heads", f"must divide the {shape.value_heads} value heads")
        # For text, the three axes of its RoPE all have the token's position, which is plain RoPE.
        model = super().read(config.updated({"layer_types": None}), context)
        if model.activation.kind != "silu":
            raise config.unsupported("hidden_act", "must be silu in linear attention")
        bias = config.get("attention_bias", bool, False)
        return replace(
            model,
            qkv_bias=bias,
            output_bias=bias,
            qk_norm=True,
            norm_offset=1.0,
            linear=linear,
            delta=shape if any(linear) else None,
        )

    def further_shapes(self) -> tuple[object, ...]:
        return (self.delta,) if self.delta else ()

    def tidy(self, checkpoint: Checkpoint) -> None:
        super().tidy(checkpoint)
        for index, linear in enumerate(self.linear):
            if linear:
                self._split_channels(checkpoint, f"model.layers.{index}.linear_attn")
            else:
                self._split_gates(checkpoint, f"model.layers.{index}.self_attn")

    def splits(self) -> dict[str, Split]:
        splits = super().splits() | {"q_gate": Split(self.heads, self.head_size)}
        return splits | linear_splits(self.delta) if self.delta else splits

    def shard(self, share: Callable[[int], int], ranks: int) -> Self:
        return replace(super().shard(share, ranks), delta=self.delta and shard_linear(self.delta, share, ranks))

    def layer(self, loader: Loader, prefix: str, index: int) -> DecoderLayer:
        attention = self.attention(loader, prefix, index)
        return Layer(loader, prefix, index, attention=attention, mlp=self.mlp(loader, f"{prefix}.mlp"))

    def attention(self, loader: Loader, prefix: str, index: int) -> Block:
        if self.delta and self.linear[index]:
            return GatedDeltaNet(loader, f"{prefix}.linear_attn", self.delta)
        return GatedAttention(loader, prefix, index)

    def mlp(self, loader: Loader, name: str) -> Block:
        return Mlp(loader, name)

    def _split_channels(self, checkpoint: Checkpoint, name: str) -> None:
        shape = self.delta
        assert shape
        for stored, kind, *rest in (("in_proj_qkv", "in_proj", self.hidden_size), ("conv1d", "conv", 1, shape.taps)):
            parts = stacked_rows({f"{name}.{kind}_{part}.weight": rows for part, rows in shape.widths.items()})
            checkpoint.split(f"{name}.{stored}.weight", (shape.channels, *rest), parts)

    def _split_gates(self, checkpoint: Checkpoint, name: str) -> None:
        """Each head's gate is stored after its query."""

        def half(which: int) -> View:
            return lambda both: both.unflatten(0, (self.heads, 2, -1))[:, which].flatten(0, 1)

        rows = 2 * self.heads * self.head_size
        shapes = {"weight": (rows, self.hidden_size), "bias": (rows,)}
        for kind in ("weight", "bias") if self.qkv_bias else ("weight",):
            parts = {f"{name}.q_proj.{kind}": half(0), f"{name}.q_gate.{kind}": half(1)}
            checkpoint.split(f"{name}.q_proj.{kind}", shapes[kind], parts)


class GatedAttention(SelfAttention):
    def __init__(self, loader: Loader, prefix: str, index: int) -> None:
        super().__init__(loader, prefix, index)
        config = loader.config
        gates = {f"{prefix}.self_attn.q_gate": config.heads * config.head_size}
        self._gate = loader.matrix(gates, config.hidden_size, bias=config.qkv_bias)

    def attend(self, ops: Ops[Rows], x: Rows) -> Rows:
        return self.gated(ops, super().attend(ops, x), x)

    def gated(self, ops: Ops[Rows], attended: Rows, x: Rows) -> Rows:
        return ops.gate(attended, ops.linear(x, self._gate), "sigmoid")
