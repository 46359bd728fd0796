"""P-EAGLE: EAGLE-3's layers, with masks in place of the later tokens, so that one pass proposes them all."""

from collections.abc import Collection, Sequence
from typing import Any

import torch

from draft_service.drafters.base.head_drafter import HeadDrafter, HeadSequence
from draft_service.drafters.base.head_parts import HeadParts
from draft_service.drafters.base.method import (
    architecture,
    holds,
    read_mask_token,
)
from draft_service.drafters.base.spec import HeadSpec
from draft_service.drafters.eagle3 import Eagle3, Eagle3Head
from draft_service.tree.growth import TreeBuilder
from draft_service.tree.sequence import DraftSequence
from draftwire.engine.weights.settings import Settings
from draftwire.packed_trees import Ints
from draftwire.proposal import Budget
from draftwire.tree import TokenTree

_USEFUL_DEPTH = 10  # every mask costs a row, whether or not the confidence lasts that far


class ParallelEagle(Eagle3):
    def __init__(self, parts: HeadParts) -> None:
        super().__init__(parts)
        count = max(parts.spec.aux_count, 1)
        mask = parts.checkpoint.take("mask_hidden", 1, 1, count * parts.spec.width)[0]
        self.mask_token = parts.mask_token
        self.mask_feature = self.project_pieces(parts.backend.activations(mask).clone().chunk(count, dim=1))


class ParallelEagleDrafter(HeadDrafter):
    shift = 1
    head: ParallelEagle

    def branch_slots(self, budget: Budget) -> int:
        return min(budget.max_depth, _USEFUL_DEPTH) if budget.min_chance else budget.max_depth

    def first_rows(self, budget: Budget) -> int:
        return self.branch_slots(budget)

    def prepare(self, sequences: Sequence[Any], budgets: Sequence[Budget]) -> list[DraftSequence]:
        """All run the same number of masks, so each needs room for the deepest tree."""
        deepest = max(budgets, key=self.branch_slots, default=Budget())
        return super().prepare(sequences, [deepest] * len(sequences))

    def grow_from(self, builder: TreeBuilder, roots: Ints, sequences: list[HeadSequence]) -> None:
        depth = max(self.branch_slots(builder.budgets[root]) for root in roots)
        masks = min(depth - 1, *(sequence.reserved - len(sequence.tokens) for sequence in sequences))
        batch = self.whole_backlog(sequences)
        for segment in batch:
            assert segment.features is not None
            segment.branch, segment.outputs = TokenTree.chain([self.head.mask_token] * masks), 1 + masks
            segment.features = torch.cat([segment.features, self.head.mask_feature.expand(masks, -1)])
        self.grow_by_depth(builder, roots, self.scheduler.run(batch).logits)


class ParallelEagleHead(Eagle3Head):
    name = "peagle"
    title = "P-EAGLE"
    network = ParallelEagle
    drafter = ParallelEagleDrafter
    has_masks = True

    def claims_config(self, config: Settings) -> bool:
        return "peagle" in architecture(config).lower() or "ptd_token_id" in config or "pard_token" in config

    def claims_tensors(self, config: Settings, tensors: Collection[str]) -> bool:
        return holds(tensors, "mask_hidden") or (super().claims_tensors(config, tensors) and self.claims_config(config))

    def read_fields(self, spec: HeadSpec, config: Settings) -> None:
        super().read_fields(spec, config)
        read_mask_token(spec, config)
