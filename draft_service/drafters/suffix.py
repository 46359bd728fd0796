"""No model: what followed the last tokens when they occurred before, in this sequence or in an earlier output."""

import asyncio
from collections import deque
from collections.abc import Sequence

from draft_service.calibration import Calibration
from draft_service.growth import Growth
from draftwire.hidden_states import HiddenStates
from draftwire.info import DraftInfo, Load, ModelInfo
from draftwire.proposal import Budget, Proposal
from draftwire.sampling import Opening
from draftwire.suffix import SuffixIndex, continuations

_LONG_BACKLOG = 256  # tokens; indexing more than this would hold up the other streams


class OutputStore:
    """The latest outputs, up to a number of tokens."""

    def __init__(self, capacity: int) -> None:
        self.index = SuffixIndex()
        self._capacity = capacity
        self._outputs: deque[list[int]] = deque()
        self._size = 0

    def add(self, output: list[int]) -> None:
        if len(kept := output[max(len(output) - self._capacity, 0) :]) < 2:
            return
        self.index.add(kept)
        self._outputs.append(kept)
        self._size += len(kept)
        while self._size > self._capacity:
            self.index.remove(oldest := self._outputs.popleft())
            self._size -= len(oldest)


class SuffixDrafter:
    info = DraftInfo("suffix", ModelInfo("suffix"))

    def __init__(self, store_tokens: int) -> None:
        self.store = OutputStore(store_tokens)
        self.calibration = Calibration()
        self.open_sequences = 0

    def open(self, opening: Opening, vocab_size: int) -> "SuffixDrafting":
        self.open_sequences += 1
        return SuffixDrafting(self, opening)

    def load(self) -> Load:
        return Load(self.open_sequences)

    def close(self) -> None:
        pass


class SuffixDrafting:
    def __init__(self, drafter: SuffixDrafter, opening: Opening) -> None:
        self._drafter = drafter
        self._opening = opening
        self._tokens = list(opening.tokens)
        self._index = SuffixIndex()
        self._indexed = 0
        self._growth: Growth | None = None

    async def advance(self, tokens: Sequence[int], states: Sequence[HiddenStates], budget: Budget) -> Proposal:
        if self._growth and tokens:
            self._growth.learn(tokens)
        self._tokens += tokens
        if len(self._tokens) - self._indexed > _LONG_BACKLOG:
            await asyncio.to_thread(self._index.add, self._tokens, self._indexed)
        else:
            self._index.add(self._tokens, self._indexed)
        self._indexed = len(self._tokens)
        matches = self._index.matches(self._tokens) + self._drafter.store.index.matches(self._tokens)
        growth = self._growth = Growth(budget, self._drafter.calibration, self._opening.stop_token_ids)
        while growth.frontier:
            growth.extend([continuations(matches, self._tokens, node.path) for node in growth.frontier])
        return growth.proposal()

    def close(self) -> None:
        self._drafter.open_sequences -= 1
        self._drafter.store.add(self._tokens[self._opening.prompt_length :])
