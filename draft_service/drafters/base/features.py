"""Drafting for a head whose cache has a slot for each position of the target's hidden states."""

from collections.abc import Sequence
from typing import ClassVar, Protocol

import torch

from draft_service.drafters.base.neural import CATCH_UP_ROWS, NeuralDrafter, NeuralDrafting
from draftwire.engine.runner import Segment
from draftwire.engine.state_packing import unpack_states
from draftwire.hidden_states import HiddenStates
from draftwire.limits import MAX_BACKLOG_BYTES
from draftwire.proposal import Budget
from draftwire.sampling import Opening


class Projection(Protocol):
    def project(self, states: torch.Tensor) -> torch.Tensor:
        """The target's [rows, taps * width] as the head's [rows, features]."""


class FeatureDrafting(NeuralDrafting):
    """The trunk is only ever built from the target's true states. What a head made up stays in the branch.

    States can be missing: the target had those positions cached, or the link was slow, or this cache was lost. The
    slots then go on without them, which costs some acceptance and nothing else.
    """

    shift: ClassVar[int]  # a slot pairs position i's state with token i + shift

    def __init__(self, drafter: NeuralDrafter, opening: Opening, vocab_size: int, head: Projection) -> None:
        super().__init__(drafter, opening, vocab_size)
        # A shifted slot holds the next token, so no slot holds the first.
        self.salt = opening.salt << 32 | self.tokens[0]
        self._projection = head
        self._pending: list[HiddenStates] = []
        self._position = 0  # the next one that the cache lacks
        self._length = 0  # of the trunk as we left it

    @property
    def caught_up(self) -> bool:
        return self._position == len(self.tokens) - 1

    def receive(self, states: Sequence[HiddenStates]) -> None:
        self._pending += (chunk for chunk in states if chunk.start < self.drafter.info.model.max_model_len)
        # While the planner asks for nothing, no tokens come, and so no state can be used.
        excess = sum(len(chunk.data) for chunk in self._pending) - MAX_BACKLOG_BYTES
        while excess > 0 and len(self._pending) > 1:
            excess -= len(self._pending.pop(0).data)

    def reusable_prefix(self) -> Sequence[int]:
        return self.known(self.tokens[self.shift : len(self.tokens) - 2 + self.shift])

    def take_backlog(self, budget: Budget) -> Segment | None:
        """Drop the branch, and give the new trunk slots, which the caller must run."""
        self.runner.commit(self.sequence)
        if (length := self.runner.length(self.sequence)) != self._length:
            self._position = self._length = length  # what the prefix cache had
        # Without a budget the newest slot waits, because its output is where the next proposal starts.
        end = len(self.tokens) - (1 if budget else 2)
        chunks = [fresh for chunk in self._pending if (fresh := chunk.after(self._position)) and fresh.start < end]
        positions = [position for chunk in chunks for position in range(chunk.start, min(chunk.end, end))]
        if len(positions) < (1 if budget else CATCH_UP_ROWS):
            return None
        if positions[-1] - self._position >= len(positions):
            self.runner.stop_sharing(self.sequence)
        self._position, self._length = positions[-1] + 1, length + len(positions)
        self._pending = [chunk for chunk in self._pending if chunk.end > self._position]
        states = torch.cat([unpack_states(chunk) for chunk in chunks])[: len(positions)]
        tokens = self.known([self.tokens[position + self.shift] for position in positions])
        return Segment(self.sequence, tokens, features=self._projection.project(states))
