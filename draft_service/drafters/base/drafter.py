"""The interface that every drafter has."""

from collections.abc import Mapping, Sequence
from typing import Protocol

from draftwire.hidden_states import HiddenStates
from draftwire.info import DraftInfo, Load
from draftwire.proposal import Ahead, Budget, Proposal
from draftwire.sampling import Opening
from draftwire.tree import Path


class Drafting(Protocol):
    """One sequence. Calls do not overlap."""

    async def advance(self, tokens: Sequence[int], states: Sequence[HiddenStates], budget: Budget) -> Proposal:
        """Take in newly committed tokens and the target's hidden states, and propose within the budget."""

    async def prepare(self, ahead: Ahead) -> Mapping[Path, Proposal]:
        """While the target verifies a tree: proposals, by the tokens that it must commit for each to apply."""

    def close(self) -> None: ...


class Drafter(Protocol):
    info: DraftInfo

    def open(self, opening: Opening, vocab_size: int) -> Drafting:
        """`vocab_size` is the target's."""

    def load(self) -> Load: ...

    def close(self) -> None: ...
