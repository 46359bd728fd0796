"""The sequences that are open on the target, and what their orchestrators have said of them."""

import time
from collections.abc import Sequence

from draftwire.engine.scheduler import RETRY_SECONDS, Scheduler
from draftwire.errors import DraftwireError, OutOfStepError
from draftwire.limits import MAX_LEAD
from draftwire.packed_trees import PackedTrees
from draftwire.proposal import NO_PROPOSALS, Proposals
from draftwire.verification import VerifyReply, VerifyRequest
from target_service.caller import Caller
from target_service.quarantine import Quarantine
from target_service.sequence import TargetSequence

_PLAIN_PASSES = 4  # with no round, after which none is expected


class SequenceTable:
    def __init__(self, scheduler: Scheduler) -> None:
        self.sequences: dict[int, TargetSequence] = {}  # by number, so the oldest first
        self._callers: dict[Caller, dict[int, TargetSequence]] = {}  # each with its sequences, by its own ids
        self.blocked_until = 0.0  # for want of memory
        self.passes_since_round = _PLAIN_PASSES
        self._scheduler = scheduler
        self._quarantine = Quarantine()
        self._proposals = NO_PROPOSALS  # that no pass has used yet, by the sequences' numbers

    def receive(self, caller: Caller, request: VerifyRequest) -> list[TargetSequence]:
        """Gives the new sequences."""
        self.blocked_until = 0.0
        known = self._callers.setdefault(caller, {})
        opened = [TargetSequence(caller, each) for each in request.opened]
        for sequence in opened:
            known[sequence.id] = self.sequences[sequence.number] = sequence
            self._quarantine.add(sequence)
        for id in known.keys() & request.closed:
            self.remove(known[id])
        for id in known.keys() & request.wanted_states.keys():
            known[id].wanted_states = request.wanted_states[id]
        for id in known.keys() & request.limits.keys():
            known[id].limit = min(request.limits[id], len(known[id].tokens) + MAX_LEAD)
        if request.proposals.trees.nodes:
            self._keep_proposals(caller, request.proposals)
        if request.round or request.proposals.trees.nodes:
            self.passes_since_round = 0
        if request.round:
            caller.begin_round(request.round, request.wait_ms / 1e3)
        return [sequence for sequence in opened if not sequence.ended]

    def hang_up(self, caller: Caller) -> None:
        for sequence in list(self._callers.get(caller, {}).values()):
            self.remove(sequence)
        self._callers.pop(caller, None)

    def remove(self, sequence: TargetSequence) -> None:
        if self.sequences.pop(sequence.number, None):
            del self._callers[sequence.caller][sequence.id]
            sequence.ended = True
            sequence.constraint = None  # ends its process now, and not at some later collection of garbage
            self._scheduler.release(sequence)
            self.blocked_until = 0.0

    def fail(self, sequence: TargetSequence, error: DraftwireError) -> None:
        if sequence.number in self.sequences:
            self.remove(sequence)
            sequence.caller.send(VerifyReply(errors={sequence.id: error}))

    def delay(self) -> float | None:
        """The one rule for overlap: a pass starts as soon as a sequence is due, and no caller's wait is running."""
        if self._quarantine.has_waiting:
            if overdue := self._quarantine.overdue_suspect():
                self.fail(overdue, OutOfStepError("a suspect was not given its limit in time"))
            self._quarantine.admit()
        if not any(sequence.is_due for sequence in self.sequences.values()):
            return RETRY_SECONDS if self._quarantine.has_waiting else None
        return max(self.blocked_until, *(caller.wait_until for caller in self._callers)) - time.monotonic()

    def expects_proposals(self) -> bool:
        if self.passes_since_round < _PLAIN_PASSES or self._proposals.trees.nodes:
            return True
        return any(caller.wait_seconds for caller in self._callers)

    def due(self) -> list[TargetSequence]:
        return [sequence for sequence in self.sequences.values() if sequence.is_due]

    def take_trees(self, sequences: Sequence[TargetSequence]) -> PackedTrees:
        """What still fits of these sequences' proposals, which are then forgotten."""
        proposals, numbers = self._proposals, [sequence.number for sequence in sequences]
        if proposals:
            self._proposals = self._proposals_without(numbers)
        return proposals.ahead_of(numbers, [sequence.tokens for sequence in sequences])

    def return_trees(self, sequences: Sequence[TargetSequence], trees: PackedTrees) -> None:
        """Keep the trees of sequences that could not join the pass after all."""
        numbers, bases = [each.number for each in sequences], [len(each.tokens) for each in sequences]
        self._add(Proposals(numbers, bases, trees))

    def _keep_proposals(self, caller: Caller, proposals: Proposals) -> None:
        numbers = []
        for id, base in zip(proposals.sequences, proposals.bases, strict=True):
            sequence = self._callers[caller].get(id)
            if sequence and base > len(sequence.tokens):
                self.fail(sequence, OutOfStepError(f"a tree follows {base} tokens, of only {len(sequence.tokens)}"))
            numbers.append(sequence.number if sequence else -1)
        self._add(Proposals(numbers, proposals.bases, proposals.trees))

    def _add(self, proposals: Proposals) -> None:
        """A sequence has one tree at most, so that they cannot pile up while it is given no pass."""
        if self._proposals:
            kept = self._proposals_without(proposals.sequences)
            proposals = Proposals.joined([kept, proposals])
        self._proposals = proposals

    def _proposals_without(self, numbers: Sequence[int]) -> Proposals:
        """Nor those of sequences that have ended."""
        others = self.sequences.keys() - numbers
        kept = [index for index, number in enumerate(self._proposals.sequences) if number in others]
        return self._proposals.take(kept) if kept else NO_PROPOSALS
