"""A small language model with the target's tokenizer."""

from collections.abc import Callable, Iterator, Sequence
from itertools import chain
from typing import Any

from draft_service.drafters.base.neural import Branches, NeuralDrafter
from draft_service.tree.growth import TreeBuilder
from draft_service.tree.sequence import DraftSequence
from draftwire.engine.runner import Segment
from draftwire.images.spans import text_around
from draftwire.packed_trees import Ints
from draftwire.proposal import Budget
from draftwire.sampling import Opening

_WORTH_A_ROW = 0.3  # the least chance of reaching a copied token at which it joins a step
_SHARE_OF_START = 4  # one in so many tokens of a shortened prompt


class ModelSequence(DraftSequence):
    def __init__(
        self, opening: Opening, vocab_size: int, own: list[int], to_own: Callable[[Sequence[int]], list[int]]
    ) -> None:
        super().__init__(opening, vocab_size)
        self.own = own  # the committed text in the model's ids, without any image
        self.to_own = to_own

    def extend(self, tokens: Sequence[int]) -> None:
        self.tokens += tokens
        self.own += self.to_own(tokens)

    def shorten(self, most: int) -> None:
        """The start has the task, and the end the question. Suffix matches still see what lies between."""
        start = most // _SHARE_OF_START
        if len(self.own) > most:
            del self.own[start : len(self.own) - most + start]

    def reusable_prefix(self) -> Sequence[int]:
        return self.own[:-1]


class ModelDrafter(NeuralDrafter[ModelSequence]):
    def open(self, opening: Opening, vocab_size: int) -> ModelSequence:
        own = self.known(text_around(opening.tokens, opening.images))
        return ModelSequence(opening, vocab_size, own, self.known)

    def prepare(self, sequences: Sequence[Any], budgets: Sequence[Budget]) -> list[DraftSequence]:
        if self.runner.capabilities.short_context:
            for sequence in sequences:
                self.scheduler.choose_rope_factors(sequence, len(sequence.own))
        return super().prepare(sequences, budgets)

    def length(self, sequence: ModelSequence) -> int:
        return len(sequence.own)

    def kept_path(self, sequence: ModelSequence) -> Sequence[int]:
        """The last token runs anew, for its logits."""
        number = sequence.number
        return self.runner.branch(number).follow(sequence.own[self.runner.length(number) : -1])

    def backlog(self, sequence: ModelSequence) -> int:
        return len(sequence.own) - self.runner.length(sequence.number)

    def take_backlog(self, sequences: Sequence[ModelSequence], rows: Sequence[int]) -> list[Segment]:
        starts = [self.runner.length(sequence.number) for sequence in sequences]
        return [
            Segment(sequence.number, sequence.own[start : start + count])
            for sequence, start, count in zip(sequences, starts, rows, strict=True)
        ]

    def steps(self, builder: TreeBuilder, roots: Ints) -> Iterator[Ints]:
        """The nodes to run in each. Likely seeds join them, so the model checks a whole copied span at once."""
        for nodes in chain([roots], self.levels(builder)):
            yield builder.with_likely_seeds(nodes, _WORTH_A_ROW) if self.runner.capabilities.trees else nodes

    def grow_from(self, builder: TreeBuilder, roots: Ints, sequences: list[ModelSequence]) -> None:
        steps = self.steps(builder, roots)
        nodes = next(steps)
        branches = Branches(self, builder)
        seeds = branches.add(nodes[nodes >= len(builder.sequences)])
        batch = self.take_backlog(sequences, list(map(self.backlog, sequences)))
        for root, segment in zip(roots.tolist(), batch, strict=True):
            segment.branch = seeds.get(root, segment.branch)
            segment.outputs = 1 + len(segment.branch.tokens)
        builder.add(nodes, self.guess(builder, nodes, self.scheduler.run(batch).logits))
        for nodes in steps:
            logits = self.scheduler.run(branches.segments(nodes)).logits
            builder.add(nodes, self.guess(builder, nodes, logits))
