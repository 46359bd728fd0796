"""Keeps a draft model's work within what its runner can do."""

from collections.abc import Sequence
from dataclasses import replace

from draft_service.drafters.draft_model import ModelDrafting
from draftwire.hidden_states import HiddenStates
from draftwire.proposal import Budget, Proposal


class BoundedDrafting(ModelDrafting):
    def slots(self, budget: Budget) -> int:
        return min(super().slots(budget), self.runner.capabilities.sequence_slots or self.runner.total_slots)

    async def advance(self, tokens: Sequence[int], states: Sequence[HiddenStates], budget: Budget) -> Proposal:
        if not self.runner.capabilities.trees:
            budget = replace(budget, max_children=min(budget.max_children, 1))
        return await super().advance(tokens, states, budget)
