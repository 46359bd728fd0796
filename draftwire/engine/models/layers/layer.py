"""The usual decoder layer, which most families and all draft heads use: a norm before each of two blocks."""

from typing import Protocol

from draftwire.engine.models.layers.attention import SelfAttention
from draftwire.engine.models.layers.loader import Loader
from draftwire.engine.models.layers.mlp import Mlp
from draftwire.engine.models.layers.ops import Mask, Norm, Ops, Rows


class Block(Protocol):
    def __call__(self, ops: Ops[Rows], x: Rows, residual: Rows | None = None) -> Rows: ...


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
        attention: Block | None = None,
        mlp: Block | None = None,
    ) -> None:
        """`inputs` is the width that attention reads, if that is not the hidden size."""
        self.input_norm = loader.norm(f"{prefix}.input_layernorm") if input_norm else None
        self.attention = attention or SelfAttention(loader, prefix, index, inputs=inputs, mask=mask)
        self.mlp_norm = loader.norm(f"{prefix}.post_attention_layernorm")
        self.mlp = mlp or Mlp(loader, f"{prefix}.mlp")

    def __call__(self, ops: Ops[Rows], x: Rows) -> Rows:
        return self.after_norm(ops, optional_norm(ops, x, self.input_norm), x)

    def after_norm(self, ops: Ops[Rows], normed: Rows, residual: Rows) -> Rows:
        x = self.attention(ops, normed, residual)
        return self.mlp(ops, ops.norm(x, self.mlp_norm), x)

    def inject(self, ops: Ops[Rows], x: Rows) -> Rows:
        """Put the keys and values of `x` in the cache, and return its queries."""
        assert isinstance(self.attention, SelfAttention)
        return self.attention.inject(ops, x)


def optional_norm(ops: Ops[Rows], x: Rows, norm: Norm | None) -> Rows:
    return x if norm is None else ops.norm(x, norm)
