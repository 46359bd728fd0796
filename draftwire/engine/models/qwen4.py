"""Qwen4: Qwen3.5's blocks between several residual streams, with indexed attention and embeddings of n-grams."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, Self

import torch

from draftwire.engine.models.family import Body
from draftwire.engine.models.layers.cache.layout import Layout
from draftwire.engine.models.layers.indexer import BlockIndexer
from draftwire.engine.models.layers.layer import Block
from draftwire.engine.models.layers.linear_attention import GatedDeltaNet
from draftwire.engine.models.layers.loader import Loader
from draftwire.engine.models.layers.ngrams import NgramConfig, NgramLayer
from draftwire.engine.models.layers.ops import IndexerShape, Ops, Rows
from draftwire.engine.models.layers.rope import LongRope
from draftwire.engine.models.layers.streams import HyperConnection, StreamMixer, Streams
from draftwire.engine.models.qwen3_5 import GatedAttention, Qwen35
from draftwire.engine.models.qwen3_5_moe import Qwen35Moe
from draftwire.engine.weights.checkpoint import Checkpoint, stacked_rows
from draftwire.engine.weights.settings import Settings
from draftwire.limits import MAX_TREE_NODES

_DEFAULTS = {
    "hidden_size": 2048,
    "num_hidden_layers": 40,
    "num_key_value_heads": 2,
    "partial_rotary_factor": 1.0,
    "hc_count": 4,
    "hc_lowrank": 320,
    "indexer_head_dim": 256,
    "indexer_budget": 2048,
    "indexer_compress_ratio": 4,
}
_DELAYED_ROPE = 1  # among the config's


@dataclass(frozen=True, kw_only=True)
class Qwen4(Qwen35):
    defaults = {**Qwen35.defaults, **_DEFAULTS, "indexer_n_heads": 16}

    streams: Streams = field(default_factory=Streams)
    indexer: IndexerShape = field(default_factory=IndexerShape)
    ngrams: NgramConfig = field(default_factory=NgramConfig)
    linear_gate: Literal["sigmoid", "silu"] = "silu"

    @classmethod
    def read(cls, config: Settings, context: int | None = None) -> Self:
        kinds = config.get("layer_types", list, [])
        kinds = ["full_attention" if kind == "indexed_attention" else kind for kind in kinds]
        model = super().read(config.updated({"layer_types": kinds}), context)
        gate = config.get("output_gate_type", str, "silu")
        if gate not in ("sigmoid", "silu"):
            raise config.unsupported("output_gate_type", f"'{gate}' is neither sigmoid nor silu")
        if isinstance(model.rope, LongRope):
            raise config.unsupported("rope_type", "cannot be longrope beside an indexer")
        indexer = _read_indexer(config, longest=max(model.max_positions, context or 0) + MAX_TREE_NODES)
        if indexer.size < 2 * len(model.rope.frequencies):
            raise config.error("indexer_head_dim", "is less than RoPE turns")
        return replace(
            model,
            streams=Streams(config.size("hc_count"), config.size("hc_lowrank")),
            indexer=indexer,
            ngrams=NgramConfig.read(config),
            linear_gate="sigmoid" if gate == "sigmoid" else "silu",
            # A block's key is made at its last position, and turned as at its first.
            other_ropes=(replace(model.rope, delay=indexer.block - 1),),
        )

    def further_shapes(self) -> tuple[object, ...]:
        return *super().further_shapes(), self.indexer

    def tidy(self, checkpoint: Checkpoint) -> None:
        super().tidy(checkpoint)
        heights = {"index_q_proj": self.indexer.heads * self.indexer.size, "index_k_proj": self.indexer.size}
        for stored in [name for name in checkpoint.shapes if name.endswith(".index_qk_proj.weight")]:
            parts = {stored.replace("index_qk_proj", part): rows for part, rows in heights.items()}
            checkpoint.split(stored, (sum(heights.values()), self.hidden_size), stacked_rows(parts))

    def body(self, loader: Loader) -> Body:
        return _Body(loader, self)

    def attention(self, loader: Loader, prefix: str, index: int) -> Block:
        if self.delta and self.linear[index]:
            return GatedDeltaNet(loader, f"{prefix}.linear_attn", self.delta, gate=self.linear_gate)
        return _IndexedAttention(loader, prefix, index, self.indexer)


class Qwen4Moe(Qwen4, Qwen35Moe):
    defaults = {**Qwen35Moe.defaults, **_DEFAULTS, "indexer_n_heads": 4, "num_experts": 512, "num_experts_per_tok": 10}

    @classmethod
    def read(cls, config: Settings, context: int | None = None) -> Self:
        model = super().read(config, context)
        assert model.experts
        routing = replace(model.experts.routing, normalize=config.get("norm_topk_prob", bool, True))
        return replace(model, experts=replace(model.experts, routing=routing))


def _read_indexer(config: Settings, longest: int) -> IndexerShape:
    block, budget = config.size("indexer_compress_ratio"), config.size("indexer_budget")
    if config.size("indexer_kv_heads", 1) != 1:
        raise config.unsupported("indexer_kv_heads", "must be 1")
    if budget % block:
        raise config.error("indexer_budget", f"must be a multiple of indexer_compress_ratio, which is {block}")
    return IndexerShape(
        heads=config.size("indexer_n_heads"),
        size=config.size("indexer_head_dim"),
        block=block,
        chosen=budget // block,
        most_blocks=longest // block + 1,
    )


class _IndexedAttention(GatedAttention):
    def __init__(self, loader: Loader, prefix: str, index: int, shape: IndexerShape) -> None:
        super().__init__(loader, prefix, index)
        self.attention = replace(self.attention, block=shape.block)
        self._indexer = BlockIndexer(loader, f"{prefix}.self_attn.indexer", shape, key_rope=_DELAYED_ROPE)

    def attend(self, ops: Ops[Rows], x: Rows) -> Rows:
        attended = ops.attend(self.inject(ops, x), self.attention, hidden=self._indexer(ops, x))
        return self.gated(ops, attended, x)


class _Layer:
    def __init__(self, loader: Loader, model: Qwen4, index: int) -> None:
        prefix = f"model.layers.{index}"
        self.ngrams = None
        if index in model.ngrams.layers:
            self.ngrams = NgramLayer(loader, f"{prefix}.ple", model.ngrams, model.streams)
            self._ngram_input = model.ngrams.layers.index(index)
        attention, mlp = model.attention(loader, prefix, index), model.mlp(loader, f"{prefix}.mlp")
        self._attention = HyperConnection(loader, f"{prefix}.attn_hyper_connection", model.streams, attention)
        self._mlp = HyperConnection(loader, f"{prefix}.mlp_hyper_connection", model.streams, mlp)

    def __call__(self, ops: Ops[Rows], x: Rows, *ngram_embeddings: Rows) -> Rows:
        if self.ngrams:
            x = ops.add(x, self.ngrams(ops, x, ngram_embeddings[self._ngram_input]))
        return self._mlp(ops, self._attention(ops, x))


class _Body(Body):
    """Between its layers, a row is all the streams side by side."""

    def __init__(self, loader: Loader, model: Qwen4) -> None:
        self.layers = layers = [_Layer(loader, model, index) for index in range(model.layers)]
        self._ngram_tables = [layer.ngrams.table for layer in layers if layer.ngrams]
        self._streams = model.streams
        self._mixer = StreamMixer(loader, "model.hyper_connection_mixer", model.streams)

    def look_up(self, tokens: Sequence[int], layout: Layout) -> Sequence[torch.Tensor]:
        return [table.look_up(tokens, layout) for table in self._ngram_tables]

    def enter(self, ops: Ops[Rows], x: Rows, *looked_up: Rows) -> Sequence[Rows]:
        return self._streams.copies(ops, x), *looked_up

    def tap(self, ops: Ops[Rows], x: Rows) -> Rows:
        return ops.mean(x, self._streams.count)

    def leave(self, ops: Ops[Rows], x: Rows) -> Rows:
        return self._mixer(ops, self._mixer.normalize(ops, x))
