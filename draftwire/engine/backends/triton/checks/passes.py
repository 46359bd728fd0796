"""Passes of a case, laid out by hand, since a back end has no runner."""

from collections.abc import Sequence
from itertools import islice

import torch

from draftwire.engine.models.layers.cache.layout import Layout, PageTable, Recurrence, RecurrentState, Span
from draftwire.engine.models.layers.cache.plan import pages_for
from draftwire.engine.models.layers.cache.spec import CacheSpec
from draftwire.engine.models.layers.ops import Backend, Function
from draftwire.tree import TokenTree

Step = tuple[int, int, tuple[int, ...]]  # a sequence, its new trunk rows, and the parents of a branch after those


class Passes:
    """A branch lasts for one pass. A sequence with a recurrent state ends with its first."""

    def __init__(self, backend: Backend, function: Function, spec: CacheSpec, sequences: int, longest: int) -> None:
        self._device = backend.device
        self._program = backend.compile(function)
        self._plan = plan = backend.plan(spec)
        pages = pages_for(longest)
        self._cache = backend.cache(plan, sequences * pages * plan.pages.groups)
        self._tables = []
        for sequence in range(sequences):
            frames = reversed(range(sequence, sequences * pages * plan.pages.groups, sequences))  # scattered
            self._tables.append([PageTable(list(islice(frames, pages * each.groups))) for each in plan.pages.tables])
        self._lengths = [0] * sequences
        self._states: dict[int, RecurrentState] = {}

    def run(self, inputs: Sequence[torch.Tensor], *steps: Step) -> torch.Tensor:
        spans, positions = [], []
        for sequence, rows, parents in steps:
            first = self._lengths[sequence]
            trunk = self._lengths[sequence] = first + rows
            positions += [*range(first, trunk), *(trunk - 1 + depth for depth in TokenTree(parents, parents).depths)]
            recurrence = self._recurrence(sequence, len(parents))
            spans.append(Span(rows + len(parents), first, trunk, parents, self._tables[sequence], recurrence))
        return self._program(*inputs, layout=Layout(self._cache, spans, positions))[0]

    def _recurrence(self, sequence: int, nodes: int) -> Recurrence | None:
        plan = self._plan.states
        if not plan.places:
            return None
        before = self._states.get(sequence) or RecurrentState.at_start(plan, self._device)
        recent = before.recent.new_zeros(plan.history + nodes, plan.columns)
        self._states[sequence] = RecurrentState(before.items, recent)
        return Recurrence(before, self._states[sequence])
