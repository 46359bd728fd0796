"""What every drafter knows of a sequence."""

from collections.abc import Sequence

from draft_service.tree.matches import Matcher
from draftwire.engine.sampling.penalties import Penalties
from draftwire.engine.scheduler import CachedSequence
from draftwire.hidden_states import HiddenStates
from draftwire.proposal import Budget
from draftwire.sampling import Opening


class DraftSequence(CachedSequence):
    def __init__(self, opening: Opening, vocab_size: int) -> None:
        """`vocab_size` is the target's."""
        super().__init__(opening.salt)
        self.opening = opening
        self.vocab_size = vocab_size
        self.tokens = list(opening.tokens)
        self.penalties = Penalties.of(opening, self.tokens)
        self.states_end = 0
        self._matcher: Matcher | None = None

    def extend(self, tokens: Sequence[int]) -> None:
        self.tokens += tokens

    def shorten(self, most: int) -> None:
        """For a drafter that could do without part of the prompt, before it has read any."""

    def receive(self, states: HiddenStates) -> None:
        """For a drafter that reads the target's hidden states."""

    def matcher(self, budget: Budget, is_time_dear: bool) -> Matcher | None:
        """If this budget's tree is to have suffix matches."""
        if not budget.suffix_matches or (is_time_dear and not self.opening.prediction):
            return None
        self._matcher = self._matcher or Matcher(self.opening, self.tokens)
        return self._matcher
