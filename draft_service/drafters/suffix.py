"""No model: what followed the last tokens when they occurred before, in this sequence or in an earlier output."""

from collections import deque
from collections.abc import Mapping, Sequence

from draft_service.tree.calibration import Calibration
from draft_service.tree.growth import Growth
from draft_service.tree.outcomes import start_outcomes
from draft_service.tree.repeats import Repeats
from draft_service.tree.suffix_index import SuffixIndex
from draftwire.hidden_states import HiddenStates
from draftwire.info import DraftInfo, Load, ModelInfo
from draftwire.proposal import Ahead, Budget, Proposal
from draftwire.sampling import Opening
from draftwire.tree import Path


class OutputStore:
    """The latest outputs, up to a number of tokens over all scopes. Each is found only in its own."""

    def __init__(self, capacity: int) -> None:
        self.index = SuffixIndex()
        self._capacity = capacity
        self._outputs: deque[tuple[bytes, list[int]]] = deque()
        self._size = 0

    def add(self, output: list[int], scope: bytes) -> None:
        if len(kept := output[max(len(output) - self._capacity, 0) :]) < 2:
            return
        self.index.within(scope).add(kept)
        self._outputs.append((scope, kept))
        self._size += len(kept)
        while self._size > self._capacity:
            its_scope, oldest = self._outputs.popleft()
            self.index.within(its_scope).remove(oldest)
            self._size -= len(oldest)


class SuffixDrafter:
    info = DraftInfo("suffix", ModelInfo("suffix"), drafts_ahead=True)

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
        self._repeats = Repeats(self._tokens, drafter.store.index.within(opening.cache_salt), opening=opening)
        self._growth: Growth | None = None
        self._prepared: Sequence[Growth] = ()

    async def advance(self, tokens: Sequence[int], states: Sequence[HiddenStates], budget: Budget) -> Proposal:
        if tokens:
            if self._growth:
                self._growth.learn(tokens)
            self._growth = next((growth for growth in self._prepared if growth.assumed == tuple(tokens)), None)
            self._prepared = ()
        self._tokens += tokens
        await self._repeats.catch_up()
        if not budget:
            return Proposal()
        self._growth = Growth(budget, self._opening.stop_token_ids)
        return self._grow(self._growth)

    async def prepare(self, ahead: Ahead) -> Mapping[Path, Proposal]:
        guess, calibration = self._repeats.guesses, self._drafter.calibration
        self._prepared = start_outcomes(ahead, guess, calibration, self._opening, len(self._tokens))
        return {growth.assumed: self._grow(growth) for growth in self._prepared}

    def close(self) -> None:
        self._drafter.open_sequences -= 1
        self._drafter.store.add(self._tokens[self._opening.prompt_length :], self._opening.cache_salt)

    def _grow(self, growth: Growth) -> Proposal:
        growth.exhaust(self._repeats.guesses, self._drafter.calibration)
        return growth.proposal()
