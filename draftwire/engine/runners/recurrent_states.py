"""The books of the recurrent entries: each sequence's state, and the stored states from which a prefix can be reused.

A state cannot be taken back to an earlier token. So a cached prefix ends where a state was stored, at the end of a
page: near the end of a prompt, at the last page of an output, and once in each `_KEPT_EVERY` tokens.
"""

from collections import OrderedDict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch

from draftwire.engine.models.layers.cache.layout import Recurrence, RecurrentState, Span
from draftwire.engine.models.layers.cache.plan import PAGE, StatePlan

_KEPT_EVERY = 512
_PROMPT_TAIL = 8  # tokens of a prompt that its stored state leaves out: a chat's next turn rewrites the last few
_USUAL_NODES = 16


def state_bytes(plan: StatePlan) -> int:
    return 4 * (plan.items + (plan.history + 1 + _USUAL_NODES) * plan.columns)


@dataclass(frozen=True)
class _Stored:
    state: RecurrentState
    position: int
    in_prompt: bool


@dataclass
class _Sequence:
    state: RecurrentState | None  # until its first pass, a stored one or none
    taken_in: int  # tokens that are in its state's items
    reserved: bool = False
    has_run: bool = False
    unpublished: _Stored | None = None
    latest: tuple[int, bool] | None = None  # the position and `in_prompt` of the last that it published


class RecurrentStates:
    """At most `total` states exist. Stored ones are never written, and give way to those of sequences."""

    def __init__(self, plan: StatePlan, device: torch.device, total: int) -> None:
        self._plan = plan
        self._device = device
        self._total = total
        self._sequences: dict[int, _Sequence] = {}
        self._stored: OrderedDict[bytes, RecurrentState] = OrderedDict()  # by page key, the least recently used first

    def is_stored(self, key: bytes) -> bool:
        return key in self._stored

    def open(self, sequence: int, keys: Sequence[bytes]) -> None:
        """Start from the state that is stored at the end of these pages, if there are any."""
        state = None
        if keys:
            self._stored.move_to_end(keys[-1])
            state = self._stored[keys[-1]]
        self._sequences[sequence] = _Sequence(state, len(keys) * PAGE)

    def can_reserve(self, sequence: int) -> bool:
        return self._sequences[sequence].reserved or self._held() < self._total

    def reserve(self, sequence: int) -> None:
        if not self._sequences[sequence].reserved:
            self._make_room()
            self._sequences[sequence].reserved = True

    def release(self, sequence: int) -> None:
        del self._sequences[sequence]

    def advance(self, sequence: int, span: Span, *, store: bool) -> Recurrence:
        """For the pass that is about to run this span."""
        own, history = self._sequences[sequence], self._plan.history
        before = own.state or RecurrentState.at_start(self._plan, self._device)
        in_place = own.has_run or own.state is None
        after = self._new(history + len(span.parents), before.items if in_place else None)
        in_prompt = span.trunk - span.first_slot > PAGE
        position = (span.trunk - _PROMPT_TAIL * in_prompt) // PAGE * PAGE
        recurrence = Recurrence(before, after)
        if store and position > own.taken_in and self._make_room():
            own.unpublished = _Stored(self._new(history), position, in_prompt)
            recurrence = Recurrence(before, after, own.unpublished.state, history + position - own.taken_in)
        own.state, own.taken_in, own.has_run = after, span.trunk, True
        return recurrence

    def publish(self, sequence: int, keys: Sequence[bytes]) -> None:
        """Offer what the last pass stored, in place of what the sequence stored before unless that is one to keep."""
        own = self._sequences[sequence]
        new, own.unpublished = own.unpublished, None
        if not new:
            return
        if own.latest:
            position, in_prompt = own.latest
            ended_prompt = in_prompt and not new.in_prompt
            if not ended_prompt and position // _KEPT_EVERY == new.position // _KEPT_EVERY:
                self._stored.pop(keys[position // PAGE - 1], None)
        key = keys[new.position // PAGE - 1]
        own.latest = None if key in self._stored else (new.position, new.in_prompt)  # another's is not ours to replace
        self._stored.setdefault(key, new.state)

    def commit(self, paths: Mapping[int, tuple[int, Sequence[int]]]) -> None:
        """Keep the inputs of each sequence's path among that many nodes, for the next pass to take in."""
        pieces, counts = [], {}
        for sequence, (nodes, path) in paths.items():
            state = self._sequences[sequence].state
            if state and nodes:
                chain = len(state.recent) - nodes
                pieces += [state.recent[:chain], *(state.recent[chain + node, None] for node in path)]
                counts[sequence] = chain + len(path)
        if not pieces:
            return
        for sequence, recent in zip(counts, torch.cat(pieces).split(list(counts.values())), strict=True):
            own = self._sequences[sequence]
            assert own.state
            own.state = RecurrentState(own.state.items, recent)

    def _held(self) -> int:
        return sum(own.reserved + (own.unpublished is not None) for own in self._sequences.values())

    def _make_room(self) -> bool:
        """For one more state."""
        held = self._held()
        while self._stored and held + len(self._stored) >= self._total:
            self._stored.popitem(last=False)
        return held < self._total

    def _new(self, rows: int, items: torch.Tensor | None = None) -> RecurrentState:
        if items is None:
            items = torch.empty(self._plan.items, dtype=torch.float32, device=self._device)
        return RecurrentState(items, items.new_empty(rows, self._plan.columns))
