"""No model: what followed the last tokens when they occurred before, in this sequence or in an earlier output."""

from draft_service.drafters.base.drafter import Drafter
from draft_service.tree.matches import Matcher, OutputStore
from draft_service.tree.sequence import DraftSequence
from draftwire.info import DraftInfo, ModelInfo
from draftwire.proposal import Budget
from draftwire.sampling import Opening


class SuffixSequence(DraftSequence):
    def __init__(self, opening: Opening, vocab_size: int, store: OutputStore) -> None:
        super().__init__(opening, vocab_size)
        self._matcher = Matcher(opening, self.tokens, store)

    def matcher(self, budget: Budget, is_time_dear: bool) -> Matcher | None:
        return self._matcher


class SuffixDrafter(Drafter):
    """Its trees are the seeds that every tree starts from."""

    info = DraftInfo("suffix", ModelInfo("suffix"), drafts_ahead=True)

    def __init__(self, store_tokens: int) -> None:
        self._store = OutputStore(store_tokens)

    def open(self, opening: Opening, vocab_size: int) -> DraftSequence:
        return SuffixSequence(opening, vocab_size, self._store)

    def close(self, sequence: DraftSequence) -> None:
        self._store.add(sequence.opening.salt, sequence.tokens[sequence.opening.prompt_length :])
