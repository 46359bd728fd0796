"""Medusa: from the target's last state, one small head for each of the next few tokens. It has no cache."""

import re
from collections.abc import Collection, Mapping, Sequence
from functools import cache
from typing import ClassVar

import torch

from draft_service.drafters.base.head_drafter import with_features
from draft_service.drafters.base.head_parts import HeadParts, OutputHead
from draft_service.drafters.base.method import HeadMethod, count_numbered, matrix_shape
from draft_service.drafters.base.neural import NeuralDrafter
from draft_service.drafters.base.spec import HeadSpec
from draft_service.tree.growth import TreeBuilder
from draft_service.tree.sequence import DraftSequence
from draftwire.engine.models.layers.cache.layout import Layout
from draftwire.engine.models.layers.cache.spec import CacheSpec
from draftwire.engine.models.layers.ops import Matrix, Ops, Rows
from draftwire.engine.runner import Segment
from draftwire.engine.scheduler import Scheduler
from draftwire.engine.state_packing import unpack_states
from draftwire.engine.weights.checkpoint import Checkpoint
from draftwire.engine.weights.settings import Settings
from draftwire.hidden_states import HiddenStates
from draftwire.info import DraftInfo
from draftwire.packed_trees import Ints
from draftwire.proposal import Budget
from draftwire.sampling import Opening
from draftwire.tree import TokenTree

_TO_VLLM_NAMES = {
    r"^medusa_heads?\.": "",
    r"^(\d+)\.(\d+)\.linear\.": r"blocks.\1.layers.\2.",
    r"^(\d+)\.\d+\.weight$": r"lm_heads.\1.weight",
}


class Medusa:
    cache = CacheSpec()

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


class MedusaSequence(DraftSequence):
    latest: HiddenStates | None = None

    def receive(self, states: HiddenStates) -> None:
        self.latest = states


class MedusaDrafter(NeuralDrafter[MedusaSequence]):
    def __init__(self, info: DraftInfo, scheduler: Scheduler, head: Medusa) -> None:
        super().__init__(info, scheduler)
        self._head = head

    def open(self, opening: Opening, vocab_size: int) -> MedusaSequence:
        return MedusaSequence(opening, vocab_size)

    def length(self, sequence: MedusaSequence) -> int:
        return 1

    def branch_slots(self, budget: Budget) -> int:
        return 0

    def backlog(self, sequence: MedusaSequence) -> int:
        # The state that gave the newest token is at the position before it.
        return sequence.latest is not None and sequence.latest.end == len(sequence.tokens) - 1

    def grow_from(self, builder: TreeBuilder, roots: Ints, sequences: list[MedusaSequence]) -> None:
        states = torch.cat([unpack_states(sequence.latest)[-1:] for sequence in sequences if sequence.latest])
        batch = [Segment(sequence.number, branch=TokenTree.chain([0]), outputs=1) for sequence in sequences]
        logits = self.scheduler.run(with_features(batch, self._head.project(states))).logits
        self.grow_by_depth(builder, roots, logits.reshape(len(roots) * self._head.heads, -1))


class MedusaHeads(HeadMethod):
    name = "medusa"
    title = "Medusa"
    network = Medusa
    drafter = MedusaDrafter
    renames: ClassVar[Mapping[str, str]] = {}
    first_tensor = "blocks.0.layers.0.weight"
    overrides = ()
    in_speculators = has_layers = False

    def read_own_format(self, config: Settings, tensors: Collection[str] | None, name: str) -> HeadSpec | None:
        """FasterDecoding's files, whole models with the heads inside, and vLLM's form."""
        is_vllm = config.get("model_type", str, "") == "medusa"
        by_tensors = any(re.match(r"medusa_heads?\.|0\.0\.linear\.", tensor) for tensor in tensors or ())
        if not (is_vllm or by_tensors or "medusa_num_heads" in config):
            return None
        is_whole = "model.embed_tokens.weight" in (tensors or ())
        spec = HeadSpec("medusa", "vLLM" if is_vllm else "whole model" if is_whole else "FasterDecoding", config)
        spec.renames = dict(_TO_VLLM_NAMES)
        spec.heads = config.size("medusa_num_heads", config.size("num_heads", 5))
        spec.layers = config.size("medusa_num_layers", config.size("num_hidden_layers", 1) if is_vllm else 1)
        spec.width, spec.vocab_size = config.get("hidden_size", int, 0), config.get("vocab_size", int, 0)
        spec.draft_vocab_size = config.get("truncated_vocab_size", int, spec.vocab_size)
        spec.logit_scale = config.positive("logit_scale", 1.0)
        spec.trained_for = name if is_whole else config.get("base_model_name_or_path", str, "")
        if tensors is None:
            spec.notes.append("the weights may hold more heads than the config says")
        return spec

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
