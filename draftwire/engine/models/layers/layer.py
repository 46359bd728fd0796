"""The decoder layer of Llama, Mistral, Qwen2 and Qwen3, which targets, draft models and draft heads all use."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol

import torch

from draftwire.engine.models.config import DecoderConfig
from draftwire.engine.models.layers.ops import Attention, Backend, Mask, Matrix, Norm, Ops, Rows


class Weights(Protocol):
    def __contains__(self, name: str) -> bool: ...

    def take(self, name: str, *shape: int) -> torch.Tensor: ...

    def peek(self, name: str) -> torch.Tensor: ...

    def skip(self, name: str) -> None: ...


@dataclass(frozen=True)
class Loader:
    """Turns named tensors into a backend's matrices and norms."""

    weights: Weights
    backend: Backend
    config: DecoderConfig

    def matrix(self, outputs: Mapping[str, int], inputs: int, *, gated: bool = False) -> Matrix:
        """The linear layers named in `outputs`, stacked into one, with whatever biases they have."""
        take = self.weights.take
        parts = [take(f"{name}.weight", size, inputs) for name, size in outputs.items()]
        bias = None
        if any(f"{name}.bias" in self.weights for name in outputs):
            bias = torch.cat([take(f"{name}.bias", size) for name, size in outputs.items()])
        return self.backend.matrix(torch.cat(parts) if len(parts) > 1 else parts[0], bias, gated=gated)

    def norm(self, name: str, width: int | None = None) -> Norm:
        weight = self.weights.take(f"{name}.weight", width or self.config.hidden_size)
        return Norm(self.backend.activations(weight).clone(), self.config.eps)

    def optional_norm(self, name: str, width: int | None = None) -> Norm | None:
        return self.norm(name, width) if f"{name}.weight" in self.weights else None


class Layer:
    def __init__(
        self,
        loader: Loader,
        prefix: str,
        index: int,
        *,
        inputs: int | None = None,
        input_norm: bool = True,
        mask: Mask = Mask.CAUSAL,
    ) -> None:
        """`inputs` is the width that attention reads, if that is not the hidden size."""
        config = loader.config
        hidden, inner, size = config.hidden_size, config.intermediate_size, config.head_size
        queries, keys = config.heads * size, config.kv_heads * size
        attn, mlp = f"{prefix}.self_attn", f"{prefix}.mlp"
        self.input_norm = loader.norm(f"{prefix}.input_layernorm") if input_norm else None
        self.qkv = loader.matrix(
            {f"{attn}.q_proj": queries, f"{attn}.k_proj": keys, f"{attn}.v_proj": keys}, inputs or hidden
        )
        norms = loader.optional_norm(f"{attn}.q_norm", size), loader.optional_norm(f"{attn}.k_norm", size)
        self.attention = Attention(index, config.heads, config.windows[index], mask, *norms)
        self.output = loader.matrix({f"{attn}.o_proj": hidden}, queries)
        self.mlp_norm = loader.norm(f"{prefix}.post_attention_layernorm")
        self.gate_up = loader.matrix({f"{mlp}.gate_proj": inner, f"{mlp}.up_proj": inner}, hidden, gated=True)
        self.down = loader.matrix({f"{mlp}.down_proj": hidden}, inner)

    def __call__(self, ops: Ops[Rows], x: Rows) -> Rows:
        return self.after_norm(ops, optional_norm(ops, x, self.input_norm), x)

    def after_norm(self, ops: Ops[Rows], normed: Rows, residual: Rows) -> Rows:
        x = ops.linear(ops.attend(self.inject(ops, normed), self.attention), self.output, residual)
        return ops.linear(ops.linear(ops.norm(x, self.mlp_norm), self.gate_up), self.down, x)

    def inject(self, ops: Ops[Rows], x: Rows) -> Rows:
        """Put the keys and values of `x` in the cache, and return its queries."""
        return ops.store(ops.linear(x, self.qkv), self.attention)


def optional_norm(ops: Ops[Rows], x: Rows, norm: Norm | None) -> Rows:
    return x if norm is None else ops.norm(x, norm)
