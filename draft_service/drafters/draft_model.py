"""A small language model with the target's tokenizer."""

from collections.abc import Sequence

from draft_service.growth import Node
from draft_service.neural import CATCH_UP_ROWS, NeuralDrafter, NeuralDrafting
from draftwire.engine.runner import Logits, Segment
from draftwire.engine.scheduler import Job, run_whole
from draftwire.proposal import Budget
from draftwire.sampling import Opening


class ModelDrafting(NeuralDrafting):
    def __init__(self, drafter: NeuralDrafter, opening: Opening, vocab_size: int) -> None:
        super().__init__(drafter, opening, vocab_size)
        self._next: Logits | None = None  # the logits after the trunk, for a second proposal from the same place

    def reusable_prefix(self) -> Sequence[int]:
        return self.known(self.tokens[:-1])

    def catch_up(self, budget: Budget) -> Job[Logits | None]:
        runner, sequence = self.runner, self.sequence
        # The accepted nodes that were run are already in the cache. The last token runs anew, for its logits.
        runner.commit(sequence, runner.branch(sequence).follow(self.tokens[runner.length(sequence) : -1]))
        backlog = self.known(self.tokens[runner.length(sequence) :])
        if budget and backlog:
            self._next = (yield from run_whole(Segment(sequence, backlog, outputs=1))).logits[0]
        elif len(backlog) > CATCH_UP_ROWS:
            yield from run_whole(Segment(sequence, backlog[:-1]))
        return self._next

    def extend(self, nodes: Sequence[Node]) -> Job[Sequence[Logits]]:
        if not (branch := self.as_branch(nodes)):
            return []
        output = yield Segment(self.sequence, branch=branch, outputs=len(nodes))
        return list(output.logits)
