"""Medusa: from the target's last state, one small head for each of the next few tokens. It has no cache."""

from collections.abc import Collection, Mapping, Sequence
from functools import cache
from typing import ClassVar

import torch

from draft_service.checkpoints import medusa as medusa_format
from draft_service.checkpoints.spec import HeadSpec
from draft_service.drafters.base.head_parts import HeadParts, OutputHead
from draft_service.drafters.base.method import (
    HeadMethod,
    count_numbered,
    matrix_shape,
)
from draft_service.drafters.base.neural import Forecast, NeuralDrafter, NeuralDrafting
from draftwire.engine.models.layers.layout import CacheShape, Layout
from draftwire.engine.models.layers.ops import Matrix, Ops, Rows
from draftwire.engine.models.layers.rope import Rope
from draftwire.engine.runner import Segment
from draftwire.engine.scheduler import Job
from draftwire.engine.state_packing import unpack_states
from draftwire.engine.weights.checkpoint import Checkpoint
from draftwire.engine.weights.settings import Settings
from draftwire.hidden_states import HiddenStates
from draftwire.proposal import Budget
from draftwire.sampling import Opening
from draftwire.tree import TokenTree


class Medusa:
    cache_shape = CacheShape(layers=0, kv_heads=1, head_size=2, rope=Rope((1.0,)))

    def __init__(self, parts: HeadParts) -> None:
        spec = parts.spec
        self.heads = spec.heads
        self.project = parts.backend.activations
        self._scale = spec.logit_scale
        self._blocks = [
            [_block(parts, f"blocks.{i}.layers.{j}") for j in range(spec.layers)] for i in range(spec.heads)
        ]
        self._outputs = _output_heads(parts)
        self._body = parts.backend.compile(self.run)

    def run(self, ops: Ops[Rows], state: Rows) -> list[Rows]:
        results = []
        for blocks in self._blocks:
            x = state
            for block in blocks:
                x = ops.linear(x, block, x)
            results.append(x)
        return results

    def forward(
        self, tokens: Sequence[int], features: torch.Tensor | None, layout: Layout, taps: tuple[int, ...]
    ) -> tuple[torch.Tensor, Mapping[int, torch.Tensor]]:
        assert features is not None
        return features, {}

    def logits(self, states: torch.Tensor) -> torch.Tensor:
        """[rows, heads * vocabulary]."""
        return torch.cat([head(x) for head, x in zip(self._outputs, self._body(states), strict=True)], 1) * self._scale


def _block(parts: HeadParts, name: str) -> Matrix:
    """silu(Wx + b), as a gated matrix whose other half is the constant 1."""
    width = parts.spec.width
    weight = parts.checkpoint.take(f"{name}.weight", width, width)
    has_bias = f"{name}.bias" in parts.checkpoint or "blocks.0.layers.0.bias" in parts.checkpoint
    bias = parts.checkpoint.take(f"{name}.bias", width) if has_bias else weight.new_zeros(width)
    halves = torch.cat([weight, torch.zeros_like(weight)]), torch.cat([bias, torch.ones_like(bias)])
    return parts.backend.matrix(*halves, gated=True)


def _output_heads(parts: HeadParts) -> list[OutputHead]:
    spec, checkpoint, ids = parts.spec, parts.checkpoint, None
    if spec.draft_vocab_size < spec.vocab_size:
        ids = parts.checked_ids(checkpoint.take("token_map", spec.draft_vocab_size, floating=False), "token_map")
    else:
        checkpoint.skip("token_map")

    @cache
    def load(name: str | None) -> OutputHead:
        is_cut = name is not None and ids is not None and checkpoint.shape(name)[0] != spec.vocab_size
        shape = spec.draft_vocab_size if is_cut else spec.vocab_size, spec.width
        weight = checkpoint.take(name, *shape) if name else parts.target.head(*shape)
        return OutputHead(parts.backend, weight if is_cut or ids is None else weight[ids], ids, spec.vocab_size)

    names = [f"lm_heads.{index}.weight" for index in range(spec.heads)]
    if spec.layer.get("original_lm_head", bool, False) or not any(name in checkpoint for name in names):
        shared = next((name for name in ("lm_head.weight", names[0]) if name in checkpoint), None)
        return [load(shared)] * spec.heads
    return [load(name) for name in names]


class MedusaDrafting(NeuralDrafting):
    def __init__(self, drafter: NeuralDrafter, opening: Opening, vocab_size: int, head: Medusa) -> None:
        super().__init__(drafter, opening, vocab_size)
        self._head = head
        self._latest: HiddenStates | None = None

    def receive(self, states: Sequence[HiddenStates]) -> None:
        self._latest = states[-1] if states else self._latest

    def slots(self, budget: Budget) -> int:
        return 1

    def catch_up(self, budget: Budget) -> Job[Forecast | None]:
        self.runner.commit(self.sequence)
        # The state that gave the newest token is at the position before it.
        if not budget or not self._latest or self._latest.end != len(self.tokens) - 1:
            return None
        state = self._head.project(unpack_states(self._latest)[-1:])
        draw = self.draw_by_depth(self._head.heads)
        output = yield Segment(self.sequence, branch=TokenTree.chain([0]), outputs=1, features=state, draw=draw)
        self.by_depth = output.guesses or list(output.logits.reshape(self._head.heads, -1))
        return self.by_depth[0]


class MedusaHeads(HeadMethod):
    name = "medusa"
    title = "Medusa"
    network = Medusa
    drafting = MedusaDrafting
    renames: ClassVar[Mapping[str, str]] = {}
    first_tensor = "blocks.0.layers.0.weight"
    overrides = ()
    in_speculators = has_layers = False

    def read_own_format(self, config: Settings, tensors: Collection[str] | None, name: str) -> HeadSpec | None:
        return medusa_format.read(config, tensors, name)

    def measure(self, spec: HeadSpec, checkpoint: Checkpoint) -> None:
        if spec.format == "whole model":
            checkpoint.skip_matching(r"model\.")
            if "lm_heads.0.weight" in checkpoint:
                checkpoint.skip("lm_head.weight")
        spec.heads = max(count_numbered(checkpoint, r"(?:blocks|lm_heads)\.(\d+)\."), 1)
        spec.layers = max(count_numbered(checkpoint, r"blocks\.\d+\.layers\.(\d+)\."), 1)
        spec.width = matrix_shape(checkpoint, self.first_tensor)[1]
        if not spec.vocab_size and "lm_heads.0.weight" in checkpoint:
            spec.vocab_size = spec.draft_vocab_size = matrix_shape(checkpoint, "lm_heads.0.weight")[0]

    def describe_layers(self, spec: HeadSpec) -> str:
        return f"{spec.heads} heads of {spec.layers} each"
