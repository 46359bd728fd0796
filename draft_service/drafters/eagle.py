"""EAGLE-1 and -2: a layer that predicts the target's next final state, from its last one and the next token."""

from collections.abc import Collection, Mapping, Sequence

import torch

from draft_service.drafters.base.head_drafter import HeadDrafter, HeadSequence, with_features
from draft_service.drafters.base.head_parts import HeadParts
from draft_service.drafters.base.method import (
    HeadMethod,
    holds,
)
from draft_service.drafters.base.neural import Branches
from draft_service.drafters.base.spec import HeadSpec
from draft_service.tree.growth import TreeBuilder
from draftwire.engine.models.layers.cache.layout import Layout
from draftwire.engine.models.layers.layer import Layer, optional_norm
from draftwire.engine.models.layers.ops import Embedding, Ops, Program, Rows
from draftwire.engine.runner import Output
from draftwire.engine.weights.settings import Settings
from draftwire.packed_trees import Ints


class FeatureNetwork:
    """Each row reads a token's embedding and a feature, as in EAGLE, EAGLE-3 and MTP."""

    _embed: Embedding
    _body: Program

    def forward(
        self, tokens: Sequence[int], features: torch.Tensor | None, layout: Layout, taps: tuple[int, ...]
    ) -> tuple[torch.Tensor, Mapping[int, torch.Tensor]]:
        assert features is not None
        return self._body(self._embed(tokens), features, layout=layout)[0], {}


class Eagle(FeatureNetwork):
    def __init__(self, parts: HeadParts) -> None:
        loader, spec = parts.loader, parts.spec
        hidden = loader.config.hidden_size
        norm = loader.norm if spec.layernorms else loader.optional_norm
        if spec.fc_bias:
            parts.checkpoint.shape("fc.bias")
        self.cache = loader.cache
        self.project = parts.backend.activations
        self.logits = parts.output_head(norm("pre_lm_head_layernorm"))
        self._embed = parts.embedding()
        self._embedding_norm = norm("embedding_layernorm")
        self._fc = loader.matrix({"fc": hidden}, hidden + spec.width)
        first_is_normed = spec.layernorms or "layers.0.input_layernorm.weight" in parts.checkpoint
        self._layers = [
            Layer(loader, f"layers.{i}", i, input_norm=i > 0 or first_is_normed) for i in range(spec.layers)
        ]
        self._body = parts.backend.compile(self.run)

    def run(self, ops: Ops[Rows], embeddings: Rows, features: Rows) -> list[Rows]:
        x = ops.linear(ops.concat(optional_norm(ops, embeddings, self._embedding_norm), features), self._fc)
        for layer in self._layers:
            x = layer(ops, x)
        return [x]


class EagleDrafter(HeadDrafter):
    """Each node's feature is its parent's output. EAGLE-3 and MTP draft in the same way."""

    shift = 1

    def run_roots(self, sequences: Sequence[HeadSequence]) -> Output:
        """With an output for each sequence's last token."""
        batch = self.whole_backlog(sequences)
        for segment in batch:
            segment.outputs = 1
        return self.scheduler.run(batch)

    def grow_from(self, builder: TreeBuilder, roots: Ints, sequences: list[HeadSequence]) -> None:
        output = self.run_roots(sequences)
        builder.add(roots, self.guess(builder, roots, output.logits))
        branches, states = Branches(self, builder), output.states
        for nodes in self.levels(builder):
            features = states[builder.parent_runs(nodes)]
            output = self.scheduler.run(with_features(branches.segments(nodes), features))
            builder.add(nodes, self.guess(builder, nodes, output.logits))
            states = torch.cat([states, output.states])


class EagleHead(HeadMethod):
    name = "eagle"
    title = "EAGLE"
    network = Eagle
    drafter = EagleDrafter

    def claims_config(self, config: Settings) -> bool:
        return config.get("num_hidden_layers", int, 0) == 1

    def claims_tensors(self, config: Settings, tensors: Collection[str]) -> bool:
        # A language model has a final norm, and its layers under `model.`.
        return holds(tensors, "fc.weight") or (self.first_tensor in tensors and not holds(tensors, "norm.weight"))

    def read_speculators(self, spec: HeadSpec, config: Settings) -> None:
        spec.renames = {r"^fusion_fc\.": "fc.", r"^transformer\.": "layers.0."}
        spec.layernorms = config.get("layernorms", bool, False)
        spec.fc_bias = config.get("fusion_bias", bool, False)
