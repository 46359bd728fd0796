"""Gated DeltaNet, in place of a layer's attention. It keeps a state of fixed size, and nothing in the KV cache."""

from collections.abc import Callable
from dataclasses import replace

import torch

from draftwire.engine.models.layers.loader import Loader, Split
from draftwire.engine.models.layers.mlp import block_output
from draftwire.engine.models.layers.ops import DeltaRule, DeltaShape, GateKind, Norm, Ops, Rows
from draftwire.errors import ConfigError


class GatedDeltaNet:
    def __init__(self, loader: Loader, name: str, shape: DeltaShape, gate: GateKind = "silu") -> None:
        self._gate = gate
        hidden = loader.config.hidden_size
        heads, values = shape.value_heads, shape.widths["v"]
        self._qkv = loader.matrix(
            {f"{name}.in_proj_{part}": width for part, width in shape.widths.items()}, hidden, bias=False
        )
        self._gates = loader.exact_matrix({f"{name}.in_proj_b": heads, f"{name}.in_proj_a": heads}, hidden)
        self._output_gate = loader.matrix({f"{name}.in_proj_z": values}, hidden, bias=False)
        self._norm = Norm(loader.floats(f"{name}.norm.weight", shape.value_size), loader.config.eps)
        self._output = loader.matrix({f"{name}.out_proj": hidden}, values, bias=False)
        self._rule = load_rule(loader, name, shape)

    def __call__(self, ops: Ops[Rows], x: Rows, residual: Rows | None = None) -> Rows:
        mixed = ops.delta_rule(ops.concat(ops.linear(x, self._qkv), ops.linear(x, self._gates)), self._rule)
        gated = ops.gate(ops.norm(mixed, self._norm), ops.linear(x, self._output_gate), self._gate)
        return block_output(ops, gated, self._output, residual)


def load_rule(loader: Loader, name: str, shape: DeltaShape) -> DeltaRule:
    filters = [
        loader.floats(f"{name}.conv_{part}.weight", width, 1, shape.taps) for part, width in shape.widths.items()
    ]
    # In float64, where libraries' differences round away.
    rates = loader.weights.take(f"{name}.A_log", shape.value_heads).double().exp()
    return DeltaRule(
        loader.cache.add(shape.cache(name)),
        shape,
        convolution=torch.cat(filters)[:, 0].T.contiguous(),
        rates=rates.to(loader.backend.device, torch.float32),
        offsets=loader.floats(f"{name}.dt_bias", shape.value_heads),
    )


def linear_splits(shape: DeltaShape) -> dict[str, Split]:
    keys, values = Split(shape.key_heads, shape.key_size), Split(shape.value_heads, shape.value_size)
    return {
        **dict.fromkeys(("in_proj_q", "in_proj_k", "conv_q", "conv_k"), keys),
        **dict.fromkeys(("in_proj_v", "in_proj_z", "conv_v"), values),
        **dict.fromkeys(("in_proj_a", "in_proj_b", "A_log", "dt_bias"), Split(shape.value_heads)),
        "out_proj": values._replace(by_input=True),
    }


def shard_linear(shape: DeltaShape, share: Callable[[int], int], ranks: int) -> DeltaShape:
    if shape.key_heads % ranks:
        raise ConfigError(f"--tensor-parallel-size {ranks} must divide linear attention's {shape.key_heads} key heads")
    return replace(shape, key_heads=share(shape.key_heads), value_heads=share(shape.value_heads))
