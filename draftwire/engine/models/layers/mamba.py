"""Mamba-2, which is linear attention: its B is the keys, its C the queries, and its x the values."""

from dataclasses import replace

import torch

from draftwire.engine.models.layers.linear_attention import load_rule
from draftwire.engine.models.layers.loader import Loader
from draftwire.engine.models.layers.mlp import block_output
from draftwire.engine.models.layers.ops import DeltaShape, MambaWeights, Ops, Rows
from draftwire.engine.weights.checkpoint import Checkpoint, stacked_rows


class Mamba2:
    def __init__(self, loader: Loader, name: str, shape: DeltaShape) -> None:
        hidden, values = loader.config.hidden_size, shape.widths["v"]
        channels = {f"{name}.in_proj_{part}": width for part, width in shape.widths.items()}
        self._channels = loader.matrix(channels, hidden, bias=False)
        self._steps = loader.exact_matrix({f"{name}.in_proj_a": shape.value_heads}, hidden)
        self._output_gate = loader.matrix({f"{name}.in_proj_z": values}, hidden, bias=False)
        self._norm = replace(loader.norm(f"{name}.norm", values), group=values // shape.key_heads)
        self._output = loader.matrix({f"{name}.out_proj": hidden}, values, bias=False)
        biases = [loader.floats(f"{name}.conv_{part}.bias", width) for part, width in shape.widths.items()]
        own = MambaWeights(torch.cat(biases), loader.floats(f"{name}.D", shape.value_heads))
        self._rule = replace(load_rule(loader, name, shape), mamba=own)

    def __call__(self, ops: Ops[Rows], x: Rows, residual: Rows | None = None) -> Rows:
        mixed = ops.delta_rule(ops.concat(ops.linear(x, self._channels), ops.linear(x, self._steps)), self._rule)
        gated = ops.gate(mixed, ops.linear(x, self._output_gate), "silu")
        return block_output(ops, ops.norm(gated, self._norm), self._output, residual)


def split_mamba(checkpoint: Checkpoint, name: str, shape: DeltaShape, hidden: int) -> None:
    """Into the parts that linear attention has."""
    channels = {part: shape.widths[part] for part in "vkq"}
    inputs = {"z": channels["v"], **channels, "a": shape.value_heads}
    parts = stacked_rows({f"{name}.in_proj_{part}.weight": rows for part, rows in inputs.items()})
    checkpoint.split(f"{name}.in_proj.weight", (sum(inputs.values()), hidden), parts)
    for kind, rest in (("weight", (1, shape.taps)), ("bias", ())):
        parts = stacked_rows({f"{name}.conv_{part}.{kind}": rows for part, rows in channels.items()})
        checkpoint.split(f"{name}.conv1d.{kind}", (shape.channels, *rest), parts)
