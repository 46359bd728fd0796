"""The sequences of one loop: what a pass commits to them, and when their choices are told."""

import time
from collections.abc import Iterable

from draftwire.errors import require
from draftwire.tree import ROOT
from draftwire.verification import PassResult
from orchestrator.choice import Round
from orchestrator.rounds.sequence import RunningSequence

# A write to a client costs more than a round. On a busy target each sequence gets one at most this often.
_UNPACED_SEQUENCES = 8
_PACE_SECONDS = 0.003  # for each sequence
_SLOWEST_PACE_SECONDS = 0.1


class SequenceTable:
    """The dictionaries are by id."""

    def __init__(self) -> None:
        self.held: dict[int, RunningSequence] = {}  # by the target, until each proposal of their fixed shape comes
        self.unheld: dict[int, RunningSequence] = {}  # the others, planned or plain, with which the target runs ahead
        self.planned: dict[int, RunningSequence] = {}
        self._sequences: dict[int, RunningSequence] = {}

    def __len__(self) -> int:
        return len(self._sequences)

    @property
    def is_paced(self) -> bool:
        return len(self._sequences) > _UNPACED_SEQUENCES

    def all(self) -> list[RunningSequence]:
        return list(self._sequences.values())

    def among(self, ids: Iterable[int]) -> list[RunningSequence]:
        """Those that have not ended."""
        return [self._sequences[id] for id in ids if id in self._sequences]

    def add(self, sequence: RunningSequence) -> None:
        self._sequences[sequence.id] = sequence
        (self.held if sequence.fixed else self.unheld)[sequence.id] = sequence
        if sequence.is_planned:
            self.planned[sequence.id] = sequence

    def remove(self, sequence: RunningSequence) -> None:
        for group in (self._sequences, self.held, self.unheld, self.planned):
            group.pop(sequence.id, None)

    def commit(self, result: PassResult) -> list[RunningSequence | None]:
        """Gives the result's sequences in its order, with None for one that has ended."""
        sequences = list(map(self._sequences.get, result.verified.sequences))
        bases, proposed = result.verified.bases, result.verified.trees.counts.tolist()
        for sequence, base, tokens, nodes, count in zip(
            sequences, bases, result.tokens, result.nodes, proposed, strict=True
        ):
            if not sequence:
                continue
            require(base == len(sequence.tokens) and tokens, "its result does not follow the committed tokens")
            round = Round(tokens, len(nodes) - (nodes[-1] == ROOT), count, result.logprobs.get(sequence.id, ()))
            if not sequence.passes:
                round.cached_tokens = result.cached_tokens.get(sequence.id, 0)
                round.prompt_logprobs = sequence.prompt_logprobs
            sequence.tokens += tokens
            sequence.passes += 1
            sequence.unread.append(round)
        return sequences

    def wake_readers(self) -> None:
        now, count = time.monotonic(), len(self._sequences)
        pace = min(count * _PACE_SECONDS, _SLOWEST_PACE_SECONDS) if self.is_paced else 0.0
        for sequence in self._sequences.values():
            if sequence.unread and now >= sequence.woken_at + pace:
                sequence.woken_at, sequence.is_paced = now, pace > 0
                sequence.wake()
