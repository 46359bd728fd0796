"""P-EAGLE: EAGLE-3's layers, with masks in place of the later tokens, so that one pass proposes them all."""

from collections.abc import Collection

import torch

from draft_service.checkpoints.spec import HeadSpec
from draft_service.drafters.base.features import FeatureDrafting
from draft_service.drafters.base.head_parts import HeadParts
from draft_service.drafters.base.method import (
    architecture,
    holds,
    read_mask_token,
)
from draft_service.drafters.base.neural import Forecast, NeuralDrafter, forecasts
from draft_service.drafters.eagle3 import Eagle3, Eagle3Head
from draftwire.engine.runner import Segment
from draftwire.engine.scheduler import Job, run_whole
from draftwire.engine.weights.settings import Settings
from draftwire.proposal import Budget
from draftwire.sampling import Opening
from draftwire.tree import TokenTree

_USEFUL_DEPTH = 10  # every mask costs a row, whether or not the confidence lasts that far


class ParallelEagle(Eagle3):
    def __init__(self, parts: HeadParts) -> None:
        super().__init__(parts)
        count = max(parts.spec.aux_count, 1)
        mask = parts.checkpoint.take("mask_hidden", 1, 1, count * parts.spec.width)[0]
        self.mask_token = parts.mask_token
        self.mask_feature = self.project_pieces(parts.backend.activations(mask).clone().chunk(count, dim=1))


class ParallelEagleDrafting(FeatureDrafting):
    shift = 1

    def __init__(self, drafter: NeuralDrafter, opening: Opening, vocab_size: int, head: ParallelEagle) -> None:
        super().__init__(drafter, opening, vocab_size, head)
        self._head = head

    def slots(self, budget: Budget) -> int:
        return len(self.tokens) + budget.max_depth

    def catch_up(self, budget: Budget) -> Job[Forecast | None]:
        backlog = self.take_backlog(budget)
        if backlog and self.caught_up:
            assert backlog.features is not None
            depth = min(budget.max_depth, _USEFUL_DEPTH) if budget.min_confidences else budget.max_depth
            masks = min(depth - 1, self.runner.total_slots - len(self.tokens))
            features = torch.cat([backlog.features, self._head.mask_feature.expand(masks, -1)])
            branch = TokenTree.chain([self._head.mask_token] * masks)
            draw = self.draw_by_depth(1 + masks)
            output = yield from run_whole(Segment(self.sequence, backlog.trunk, branch, 1 + masks, features, draw=draw))
            self.by_depth = forecasts(output)
        elif backlog:
            yield from run_whole(backlog)
        return self.by_depth[0] if self.caught_up and self.by_depth else None


class ParallelEagleHead(Eagle3Head):
    name = "peagle"
    title = "P-EAGLE"
    network = ParallelEagle
    drafting = ParallelEagleDrafting
    has_masks = True

    def claims_config(self, config: Settings) -> bool:
        return "peagle" in architecture(config).lower() or "ptd_token_id" in config or "pard_token" in config

    def claims_tensors(self, config: Settings, tensors: Collection[str]) -> bool:
        return holds(tensors, "mask_hidden") or (super().claims_tensors(config, tensors) and self.claims_config(config))

    def read_fields(self, spec: HeadSpec, config: Settings) -> None:
        super().read_fields(spec, config)
        read_mask_token(spec, config)
