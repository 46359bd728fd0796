"""Granite: Llama, with a scale on the embeddings, the scores, each block's output and the logits."""

from dataclasses import dataclass, replace
from typing import Self

from draftwire.engine.models.family import DecoderLayer
from draftwire.engine.models.layers.attention import SelfAttention
from draftwire.engine.models.layers.layer import Block, Layer, optional_norm
from draftwire.engine.models.layers.loader import Loader
from draftwire.engine.models.layers.mlp import Mlp
from draftwire.engine.models.layers.ops import Ops, Rows
from draftwire.engine.models.llama import Llama
from draftwire.engine.weights.settings import Settings


@dataclass(frozen=True)
class Granite(Llama):
    score_scale: float = 0.0
    block_scale: float = 1.0

    @classmethod
    def read(cls, config: Settings, context: int | None = None) -> Self:
        return replace(
            super().read(config, context),
            embedding_scale=config.positive("embedding_multiplier", 1.0),
            logit_scale=1 / config.positive("logits_scaling", 1.0),
            score_scale=config.positive("attention_multiplier", 1.0),
            block_scale=config.positive("residual_multiplier", 1.0),
        )

    def layer(self, loader: Loader, prefix: str, index: int) -> DecoderLayer:
        attention = SelfAttention(loader, prefix, index, scale=self.score_scale)
        parts = Layer(loader, prefix, index, attention=attention, mlp=self.mlp(loader, f"{prefix}.mlp"))

        def run(ops: Ops[Rows], x: Rows) -> Rows:
            x = ops.add(x, parts.attention(ops, optional_norm(ops, x, parts.input_norm)), self.block_scale)
            return ops.add(x, parts.mlp(ops, ops.norm(x, parts.mlp_norm)), self.block_scale)

        return run

    def mlp(self, loader: Loader, name: str) -> Block:
        return Mlp(loader, name)
