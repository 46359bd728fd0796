"""Drafting for a head whose cache has a slot for each position of the target's hidden states."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch

from draft_service.drafters.base.neural import NeuralDrafter
from draft_service.tree.sequence import DraftSequence
from draftwire.engine.runner import Segment
from draftwire.engine.scheduler import Scheduler
from draftwire.engine.state_packing import unpack_states
from draftwire.hidden_states import HiddenStates
from draftwire.info import DraftInfo
from draftwire.limits import MAX_BACKLOG_BYTES
from draftwire.sampling import Opening


class HeadSequence(DraftSequence):
    """States can be missing: the target had those positions cached, or the link was slow, or this cache was lost.

    The slots then go on without them, which costs some acceptance and nothing else.
    """

    def __init__(
        self, opening: Opening, vocab_size: int, shift: int, known: Callable[[Sequence[int]], list[int]]
    ) -> None:
        super().__init__(opening, vocab_size)
        self.salt = opening.salt << 32 | self.tokens[0]  # a shifted slot holds the next token, so none holds the first
        self.images = opening.images  # a slot holds the target's state, which has seen them
        self.pending: list[HiddenStates] = []
        self.position = 0  # the next one that the cache lacks
        self.slots = 0  # of the trunk, as the drafter left it
        self._shift = shift
        self._known = known

    def receive(self, states: HiddenStates) -> None:
        self.pending.append(states)
        # While the planner asks for nothing, no tokens come, and so no state can be used.
        excess = sum(len(chunk.data) for chunk in self.pending) - MAX_BACKLOG_BYTES
        while excess > 0 and len(self.pending) > 1:
            excess -= len(self.pending.pop(0).data)

    def reusable_prefix(self) -> Sequence[int]:
        return self._known(self.tokens[self._shift : len(self.tokens) - 2 + self._shift])

    def usable(self) -> list[range]:
        """For each pending chunk, the positions that the cache lacks and whose next token is known."""
        return [range(max(each.start, self.position), min(each.end, len(self.tokens) - 1)) for each in self.pending]


class HeadDrafter(NeuralDrafter[HeadSequence]):
    """The trunk is only ever built from the target's true states. What a head made up stays in the branch."""

    shift: ClassVar[int]  # a slot pairs position i's state with token i + shift

    def __init__(self, info: DraftInfo, scheduler: Scheduler, head: Any) -> None:
        """`head.project` turns the target's [rows, taps * width] into the head's [rows, features]."""
        super().__init__(info, scheduler)
        self.head = head

    def open(self, opening: Opening, vocab_size: int) -> HeadSequence:
        return HeadSequence(opening, vocab_size, self.shift, self.known)

    def backlog(self, sequence: HeadSequence) -> int:
        if (slots := self.runner.length(sequence.number)) != sequence.slots:
            sequence.position = sequence.slots = slots  # what the prefix cache had
        return sum(map(len, sequence.usable()))

    def is_up_to_date(self, sequence: HeadSequence) -> bool:
        # The state that gave the newest token is at the position before it.
        return any(len(sequence.tokens) - 2 in positions for positions in sequence.usable())

    def take_backlog(self, sequences: Sequence[HeadSequence], rows: Sequence[int]) -> list[Segment]:
        batch, states = [], []
        for sequence, count in zip(sequences, rows, strict=True):
            positions: list[int] = []
            for chunk, usable in zip(sequence.pending, sequence.usable(), strict=True):
                if taken := usable[: count - len(positions)]:
                    states.append(unpack_states(chunk)[taken.start - chunk.start : taken.stop - chunk.start])
                    positions += taken
            if positions[-1] - sequence.position >= count:
                self.runner.stop_sharing(sequence.number)
            sequence.position, sequence.slots = positions[-1] + 1, sequence.slots + count
            sequence.pending = [chunk for chunk in sequence.pending if chunk.end > sequence.position]
            tokens = [sequence.tokens[position + self.shift] for position in positions]
            batch.append(Segment(sequence.number, self.known(tokens)))
        return with_features(batch, self.head.project(torch.cat(states)))

    def whole_backlog(self, sequences: Sequence[HeadSequence]) -> list[Segment]:
        return self.take_backlog(sequences, list(map(self.backlog, sequences)))


def with_features(batch: list[Segment], features: torch.Tensor) -> list[Segment]:
    """`features` are [rows, width], for all the segments in turn."""
    for segment, own in zip(batch, features.split([segment.rows for segment in batch]), strict=True):
        segment.features = own
    return batch
