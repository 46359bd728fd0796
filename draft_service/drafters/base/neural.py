"""What the drafters that run a network share: cache memory, catching up, and the steps of a tree."""

import time
from collections.abc import Iterator, Sequence
from typing import Any, Generic, TypeVar

import numpy as np
import torch

from draft_service.drafters.base.drafter import Drafter
from draft_service.tree.growth import TreeBuilder
from draft_service.tree.sequence import DraftSequence
from draftwire.engine.runner import Segment
from draftwire.engine.sampling.draws import NO_TOKEN, Guesses
from draftwire.engine.sampling.penalties import draws_for
from draftwire.engine.scheduler import DECODE_ROWS, Scheduler
from draftwire.info import DraftInfo
from draftwire.packed_trees import Ints, ints
from draftwire.proposal import Budget
from draftwire.tree import ROOT, TokenTree

S = TypeVar("S", bound=DraftSequence)

_STEP_WEIGHT = 0.1  # of the latest step, in the estimate of a step's time


class NeuralDrafter(Drafter, Generic[S]):
    """A method supplies `backlog`, `take_backlog` and `grow_from`."""

    scheduler: Scheduler

    def __init__(self, info: DraftInfo, scheduler: Scheduler) -> None:
        self.info = info
        self.scheduler = scheduler
        self.runner = scheduler.runner
        self._step_ms = 0.0

    def length(self, sequence: S) -> int:
        """The most slots that the sequence's committed tokens take."""
        return len(sequence.tokens)

    def branch_slots(self, budget: Budget) -> int:
        """The most that a tree's nodes take."""
        return 2 * budget.max_nodes

    def first_rows(self, budget: Budget) -> int:
        """How many rows of logits a tree's first step cannot do without."""
        return 1

    def kept_path(self, sequence: S) -> Sequence[int]:
        """The nodes of the last tree that are now committed, and as good as if they had run in the trunk."""
        return ()

    def backlog(self, sequence: S) -> int:
        """How many rows the cache lacks that could be run now."""
        raise NotImplementedError

    def take_backlog(self, sequences: Sequence[S], rows: Sequence[int]) -> list[Segment]:
        """That many of each sequence's, which the caller must run."""
        raise NotImplementedError

    def is_up_to_date(self, sequence: S) -> bool:
        """Whether its backlog reaches the last committed token, whose row is where a tree starts."""
        return self.backlog(sequence) > 0

    def grow_from(self, builder: TreeBuilder, roots: Ints, sequences: list[S]) -> None:
        """`sequences` are those of the roots. They are up to date, with a backlog that is short enough for one pass."""
        raise NotImplementedError

    def close(self, sequence: DraftSequence) -> None:
        self.scheduler.release(sequence)

    def prepare(self, sequences: Sequence[Any], budgets: Sequence[Budget]) -> list[DraftSequence]:
        wanted = {
            sequence: self.length(sequence) + self.branch_slots(budget)
            for sequence, budget in zip(sequences, budgets, strict=True)
            if self._fits(sequence)
        }
        granted = self.scheduler.reserve(list(wanted), list(wanted.values()))
        if len(granted) < len(wanted):  # one that was refused more memory grows a smaller tree in what it has
            granted = [sequence for sequence in wanted if sequence.reserved >= self.length(sequence)]
        self.runner.commit({sequence.number: self.kept_path(sequence) for sequence in granted})
        return [sequence for sequence in granted if self.backlog(sequence) > DECODE_ROWS]

    def catch_up(self, sequences: Sequence[Any]) -> None:
        started = time.perf_counter()
        # The last row waits, because its output is where the next tree starts.
        shares = self.scheduler.share_prefill([self.backlog(sequence) - 1 for sequence in sequences], 0)
        count = len(shares) - shares.count(0)
        self.scheduler.run(self.take_backlog(sequences[:count], shares[:count]))
        self.scheduler.observe(time.perf_counter() - started, sum(shares))

    def batches(self, sequences: list[Any], budgets: Sequence[Budget]) -> list[list[DraftSequence]]:
        """No first step may outgrow the pass that memory was set aside for. The builder holds the others to it."""
        able = self.runner.capabilities
        if not able.max_outputs:
            return [sequences]
        most = able.max_outputs // max(1, *map(self.first_rows, budgets))
        batches: list[list[DraftSequence]] = []
        rows = 0
        for sequence in sequences:
            backlog = self.backlog(sequence) if sequence.reserved else 0
            if not batches or len(batches[-1]) >= most or rows + backlog > able.prefill_rows:
                batches.append([])
                rows = 0
            batches[-1].append(sequence)
            rows += backlog
        return batches

    def grow(self, builder: TreeBuilder) -> None:
        sequences: Sequence[Any] = builder.sequences
        spare = ints([each.reserved - self.length(each) for each in sequences])
        able = ((spare >= 0) & (builder.max_depths > 0) & (builder.rows_left > 0)).nonzero()[0].tolist()
        builder.rows_left = np.minimum(builder.rows_left, spare)
        builder.max_step = self.runner.capabilities.max_outputs
        roots = [root for root in able if self._fits(sequences[root]) and self.is_up_to_date(sequences[root])]
        if roots:
            started = time.perf_counter()
            self.grow_from(builder, ints(roots), [sequences[root] for root in roots])
            seconds = time.perf_counter() - started
            self.scheduler.observe(seconds)
            self._step_ms = min(self._step_ms, 1e3 * seconds)  # or one stall could rule out all further steps

    def levels(self, builder: TreeBuilder) -> Iterator[Ints]:
        """The nodes for each further step, for as long as one pays."""
        while len(nodes := builder.worth_a_step(self._step_ms)):
            started = time.perf_counter()
            yield nodes
            self._step_ms += _STEP_WEIGHT * (1e3 * (time.perf_counter() - started) - self._step_ms)

    def guess(
        self, builder: TreeBuilder, nodes: Ints, logits: torch.Tensor, rows: Sequence[int] | None = None
    ) -> Guesses:
        return self.runner.sampler.guess(logits, builder.draws(nodes, rows), builder.children)

    def grow_by_depth(self, builder: TreeBuilder, roots: Ints, logits: torch.Tensor) -> None:
        """For a method that predicts every depth at once, whatever the tokens between: [roots * depths, vocabulary]."""
        first_rows = builder.without_cache(roots, len(logits) // len(roots))
        everywhere = self._guess_every_row(builder, roots, logits) if self.runner.sampler.on_device else None
        nodes = roots
        while len(nodes):
            rows = first_rows[builder.nodes.owners[nodes]] + builder.nodes.depths[nodes]
            if everywhere:
                builder.add(nodes, Guesses(everywhere.tokens[rows], everywhere.confidences[rows]))
            else:
                builder.add(nodes, self.guess(builder, nodes, logits, rows.tolist()))
            nodes = builder.worth_a_step(0.0)

    def known(self, tokens: Sequence[int]) -> list[int]:
        """The tokens, with a stand-in for any id that only the target's padded vocabulary has."""
        size = self.info.model.vocab_size
        return [token if token < size else 0 for token in tokens]

    def _fits(self, sequence: S) -> bool:
        return self.length(sequence) < self.info.model.max_model_len

    def _guess_every_row(self, builder: TreeBuilder, roots: Ints, logits: torch.Tensor) -> Guesses:
        depths = list(range(len(logits) // len(roots))) * len(roots)
        sequences = [builder.sequences[root] for root in roots.repeat(len(logits) // len(roots)).tolist()]
        draws = draws_for(sequences, range(len(logits)), depths, lambda draw: [NO_TOKEN] * depths[draw])
        return self.runner.sampler.guess(logits, draws, builder.children)


class Branches:
    """Lays a builder's nodes out in the runner's branches."""

    def __init__(self, drafter: NeuralDrafter[Any], builder: TreeBuilder) -> None:
        self._drafter = drafter
        self._growth = builder
        self._slots = dict.fromkeys(range(len(builder.sequences)), ROOT)  # by node
        self._used = [0] * len(builder.sequences)

    def add(self, nodes: Ints) -> dict[int, TokenTree]:
        """The next rows of each sequence's branch, by its place in the batch. The nodes come by sequence."""
        columns = self._growth.nodes
        tokens, parents = tuple(self._drafter.known(columns.tokens[nodes].tolist())), []
        ends: dict[int, int] = {}
        for node, owner, link in zip(
            nodes.tolist(), columns.owners[nodes].tolist(), columns.links[nodes].tolist(), strict=True
        ):
            parents.append(self._slots[link])
            self._slots[node] = self._used[owner]
            self._used[owner] += 1
            ends[owner] = len(parents)
        spans = zip(ends, [0, *ends.values()], ends.values(), strict=False)
        return {owner: TokenTree(tokens[start:end], tuple(parents[start:end])) for owner, start, end in spans}

    def segments(self, nodes: Ints) -> list[Segment]:
        """With an output for each node."""
        sequences = self._growth.sequences
        return [Segment(sequences[owner].number, (), tree, len(tree.tokens)) for owner, tree in self.add(nodes).items()]
