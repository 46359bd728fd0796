"""What torch's operations on a recurrent entry share."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from math import prod

import torch

from draftwire.engine.backends.torch.transfer import upload
from draftwire.engine.models.layers.cache.layout import RecurrentState, Span
from draftwire.engine.models.layers.cache.plan import StatePlan
from draftwire.engine.models.layers.cache.spec import Recurrent

_CHUNK = 64  # rows of a chain that are stepped together, at a cost that may grow with the square of this

# From a state, some of the rows and their parents among them: their [rows, width] outputs, and the last one's state.
Steps = Callable[[torch.Tensor, slice, Sequence[int]], tuple[torch.Tensor, torch.Tensor]]


class RecurrentRows:
    """One sequence's rows that the entry's state has not taken in: a chain, and then the branch."""

    def __init__(self, plan: StatePlan, entry: Recurrent, span: Span, inputs: torch.Tensor) -> None:
        assert span.recurrence
        self._recurrence = own = span.recurrence
        self._entry = entry
        self._branch = span.parents
        first_item, first_column = plan.places[entry.name]
        self._items = slice(first_item, first_item + prod(entry.state))
        self._recent = slice(plan.history - entry.history, None), slice(first_column, first_column + entry.inputs)
        self._with_history = torch.cat([own.before.recent[self._recent], inputs])
        self.inputs = self._with_history[entry.history :]
        self._chain = len(self.inputs) - len(span.parents)
        self._stored_at = own.stored_at - plan.history if own.stored else self._chain

    def windows(self) -> torch.Tensor:
        """[history + 1, rows, inputs]: those of each row's nearest ancestors, the oldest first, and then its own."""
        history = self._entry.history
        chain_end = history + self._chain
        parents = [*range(-1, chain_end - 1), *(chain_end + parent for parent in self._branch)]
        windows = [list(range(history, len(parents)))]
        for _ in range(history):
            windows.insert(0, [parents[row] for row in windows[0]])
        return self._with_history[upload(torch.tensor(windows), self.inputs.device)]

    def step_through(self, steps: Steps) -> torch.Tensor:
        """Gives every row's output, and moves the sequence's state on to the end of the chain."""
        own = self._recurrence
        state, outputs = self._state(own.before), []
        for start, stop in pairwise(sorted({*range(0, self._chain, _CHUNK), self._stored_at, self._chain})):
            output, state = steps(state, slice(start, stop), range(-1, stop - start - 1))
            outputs.append(output)
            if own.stored and stop == self._stored_at:
                self._state(own.stored).copy_(state)
        if self._branch:
            outputs.append(steps(state, slice(self._chain, None), self._branch)[0])
        self._state(own.after).copy_(state)
        return torch.cat(outputs)

    def keep_recent(self) -> None:
        own, rows = self._recurrence, self._with_history
        own.after.recent[self._recent] = rows[self._chain :]
        if own.stored:
            own.stored.recent[self._recent] = rows[self._stored_at : self._stored_at + self._entry.history]

    def _state(self, whole: RecurrentState) -> torch.Tensor:
        return whole.items[self._items].view(self._entry.state)
