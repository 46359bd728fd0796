"""Passes of a case, laid out by hand, since a back end has no runner."""

from collections.abc import Sequence

import torch

from draftwire.engine.models.layers.layout import CacheShape, Layout, Recurrence, RecurrentState, Span, pages_for
from draftwire.engine.models.layers.ops import Backend, Function
from draftwire.tree import TokenTree

Step = tuple[int, int, tuple[int, ...]]  # a sequence, its new trunk rows, and the parents of a branch after those


class Passes:
    """A branch lasts for one pass. A sequence with a recurrent state ends with its first."""

    def __init__(self, backend: Backend, function: Function, shape: CacheShape, sequences: int, longest: int) -> None:
        self._device = backend.device
        self._program = backend.compile(function)
        self._shape = shape
        pages = sequences * pages_for(longest)
        self._cache = backend.cache(shape, pages)
        self._pages = [list(range(sequence, pages, sequences))[::-1] for sequence in range(sequences)]  # scattered
        self._lengths = [0] * sequences
        self._states: dict[int, RecurrentState] = {}

    def run(self, inputs: Sequence[torch.Tensor], *steps: Step) -> torch.Tensor:
        spans, positions = [], []
        for sequence, rows, parents in steps:
            first = self._lengths[sequence]
            trunk = self._lengths[sequence] = first + rows
            positions += [*range(first, trunk), *(trunk - 1 + depth for depth in TokenTree(parents, parents).depths)]
            recurrence = self._recurrence(sequence, len(parents))
            spans.append(Span(rows + len(parents), first, trunk, parents, self._pages[sequence], recurrence))
        return self._program(*inputs, layout=Layout(self._cache, spans, positions))[0]

    def _recurrence(self, sequence: int, nodes: int) -> Recurrence | None:
        shape = self._shape.recurrent
        if not shape:
            return None

        def recent(rows: int) -> torch.Tensor:
            return torch.zeros(shape.taps - 1 + rows, shape.layers, shape.inputs, device=self._device)

        before = self._states.get(sequence) or RecurrentState(
            torch.zeros(shape.matrices, device=self._device), recent(0)
        )
        self._states[sequence] = RecurrentState(before.matrices, recent(nodes))
        return Recurrence(before, self._states[sequence])
