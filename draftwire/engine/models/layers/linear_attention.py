"""Gated DeltaNet, in place of a layer's attention. It keeps a state of fixed size, and nothing in the KV cache."""

import torch

from draftwire.engine.models.layers.loader import Loader
from draftwire.engine.models.layers.mlp import block_output
from draftwire.engine.models.layers.ops import DeltaRule, DeltaShape, Norm, Ops, Rows


class GatedDeltaNet:
    def __init__(self, loader: Loader, name: str, shape: DeltaShape) -> None:
        hidden = loader.config.hidden_size
        heads, keys, values = shape.value_heads, shape.key_heads * shape.key_size, shape.value_heads * shape.value_size
        widths = {"q": keys, "k": keys, "v": values}
        self._qkv = loader.matrix(
            {f"{name}.in_proj_{part}": width for part, width in widths.items()}, hidden, bias=False
        )
        self._gates = loader.exact_matrix({f"{name}.in_proj_b": heads, f"{name}.in_proj_a": heads}, hidden)
        self._output_gate = loader.matrix({f"{name}.in_proj_z": values}, hidden, bias=False)
        self._norm = Norm(loader.floats(f"{name}.norm.weight", shape.value_size), loader.config.eps)
        self._output = loader.matrix({f"{name}.out_proj": hidden}, values, bias=False)

        filters = [loader.floats(f"{name}.conv_{part}.weight", width, 1, shape.taps) for part, width in widths.items()]
        # In float64, where libraries' differences round away.
        rates = loader.weights.take(f"{name}.A_log", heads).double().exp().to(loader.backend.device, torch.float32)
        offsets = loader.floats(f"{name}.dt_bias", heads)
        cache = loader.cache.add(shape.cache(name))
        self._rule = DeltaRule(cache, shape, torch.cat(filters)[:, 0].T.contiguous(), rates, offsets)

    def __call__(self, ops: Ops[Rows], x: Rows, residual: Rows | None = None) -> Rows:
        mixed = ops.delta_rule(ops.concat(ops.linear(x, self._qkv), ops.linear(x, self._gates)), self._rule)
        gated = ops.gate(ops.norm(mixed, self._norm), ops.linear(x, self._output_gate), "silu")
        return block_output(ops, gated, self._output, residual)
