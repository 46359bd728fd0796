"""EAGLE-1 and -2: a layer that predicts the target's next final state, from its last one and the next token."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

import torch

from draft_service.checkpoints.spec import HeadSpec
from draft_service.drafters.base.features import FeatureDrafting, Projection
from draft_service.drafters.base.head_parts import HeadParts
from draft_service.drafters.base.method import (
    HeadMethod,
    holds,
)
from draft_service.drafters.base.neural import Forecast, NeuralDrafter, forecasts
from draft_service.tree.growth import Node
from draftwire.engine.models.layers.layer import Layer, optional_norm
from draftwire.engine.models.layers.layout import Layout
from draftwire.engine.models.layers.ops import Ops, Rows
from draftwire.engine.runner import Segment
from draftwire.engine.scheduler import Job, run_whole
from draftwire.engine.weights.settings import Settings
from draftwire.proposal import Budget
from draftwire.sampling import Opening
from draftwire.tree import Path


class Eagle:
    def __init__(self, parts: HeadParts) -> None:
        loader, spec = parts.loader, parts.spec
        hidden = loader.config.hidden_size
        norm = loader.norm if spec.layernorms else loader.optional_norm
        if spec.fc_bias:
            parts.checkpoint.shape("fc.bias")
        self.cache_shape = parts.cache_shape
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

    def forward(
        self, tokens: Sequence[int], features: torch.Tensor | None, layout: Layout, taps: tuple[int, ...]
    ) -> tuple[torch.Tensor, Mapping[int, torch.Tensor]]:
        assert features is not None
        return self._body(self._embed(tokens), features, layout=layout)[0], {}


class EagleDrafting(FeatureDrafting):
    """Each node's feature is its parent's output. EAGLE-3 drafts in the same way."""

    shift = 1

    def __init__(self, drafter: NeuralDrafter, opening: Opening, vocab_size: int, head: Projection) -> None:
        super().__init__(drafter, opening, vocab_size, head)
        self._next: Forecast | None = None
        self._outputs: dict[Path, torch.Tensor] = {}

    def catch_up(self, budget: Budget) -> Job[Forecast | None]:
        if backlog := self.take_backlog(budget):
            wanted = self.caught_up
            output = yield from run_whole(replace(backlog, outputs=int(wanted), draw=self.draw([()])))
            if wanted:
                self._next, self._outputs = forecasts(output)[0], {(): output.states[0]}
        return self._next if self.caught_up else None

    def extend(self, nodes: Sequence[Node]) -> Job[Sequence[Forecast]]:
        paths = [node.path for node in nodes]
        if not (branch := self.as_branch(paths)):
            return []
        features = torch.stack([self._outputs[path[:-1]] for path in paths])
        output = yield Segment(
            self.sequence, branch=branch, outputs=len(nodes), features=features, draw=self.draw(paths)
        )
        self._outputs.update(zip(paths, output.states, strict=True))
        return forecasts(output)


class EagleHead(HeadMethod):
    name = "eagle"
    title = "EAGLE"
    network = Eagle
    drafting = EagleDrafting

    def claims_config(self, config: Settings) -> bool:
        return config.get("num_hidden_layers", int, 0) == 1

    def claims_tensors(self, config: Settings, tensors: Collection[str]) -> bool:
        # A language model has a final norm, and its layers under `model.`.
        return holds(tensors, "fc.weight") or (self.first_tensor in tensors and not holds(tensors, "norm.weight"))

    def read_speculators(self, spec: HeadSpec, config: Settings) -> None:
        spec.renames = {r"^fusion_fc\.": "fc.", r"^transformer\.": "layers.0."}
        spec.layernorms = config.get("layernorms", bool, False)
        spec.fc_bias = config.get("fusion_bias", bool, False)
