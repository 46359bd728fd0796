"""What the draft service needs of a drafter. Only the engine's thread calls these methods."""

from collections.abc import Sequence

from draft_service.tree.growth import TreeBuilder
from draft_service.tree.sequence import DraftSequence
from draftwire.engine.scheduler import Scheduler
from draftwire.info import DraftInfo
from draftwire.proposal import Budget
from draftwire.sampling import Opening


class Drafter:
    """The defaults are those of a drafter that has no model."""

    info: DraftInfo
    scheduler: Scheduler | None = None

    def open(self, opening: Opening, vocab_size: int) -> DraftSequence:
        """`vocab_size` is the target's."""
        return DraftSequence(opening, vocab_size)

    def close(self, sequence: DraftSequence) -> None:
        pass

    def prepare(self, sequences: Sequence[DraftSequence], budgets: Sequence[Budget]) -> list[DraftSequence]:
        """Get ready to propose for sequences that have news, which come oldest first. Gives those that are behind."""
        return []

    def catch_up(self, sequences: Sequence[DraftSequence]) -> None:
        """Run one pass over the backlogs of sequences that are behind."""

    def batches(self, sequences: list[DraftSequence], budgets: Sequence[Budget]) -> list[list[DraftSequence]]:
        """The sequences, in as few groups as there is memory to grow trees for at once."""
        return [sequences]

    def grow(self, builder: TreeBuilder) -> None:
        """Add the model's guesses to the trees."""
