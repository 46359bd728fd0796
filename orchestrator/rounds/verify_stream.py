"""A loop's stream to its target: how far each sequence may run, and which round the target is in."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from draftwire.hidden_states import HiddenStateIndices, Rows
from draftwire.info import TargetInfo
from draftwire.limits import SUSPECT_PASSES
from draftwire.packed_trees import PackedTrees
from draftwire.proposal import NO_PROPOSALS, Proposals
from draftwire.rpc.calls import Call, Ending
from draftwire.sampling import OpenedSequence
from draftwire.v1 import target_pb2
from draftwire.verification import VerifyOpen, VerifyReply, VerifyRequest
from draftwire.wire import target as wire
from orchestrator.replicas.pool import Replica
from orchestrator.rounds.sequence import RunningSequence

_LEAD = 64  # tokens that the target may run ahead of the loop
_NEAR = _LEAD // 2  # a sequence that has fewer left is worth a message
_WORTH_EXTENDING = 3 * _LEAD // 4  # and so is one that has fewer than this, in a message that is sent anyway


class VerifyStream:
    def __init__(
        self, replica: Replica[TargetInfo], on_reply: Callable[[VerifyReply], None], on_end: Callable[[Ending], None]
    ) -> None:
        assert replica.info
        self.replica = replica
        self.info = replica.info
        self.round = 0  # the latest that was sent
        self.passes_in_round = 1  # that the target has reported since it had that round
        self.unverified = NO_PROPOSALS  # that round's trees, until the first of those
        self._wait_ms = 0.0  # that the round told it to wait after that pass
        self._on_reply = on_reply
        self._call = Call(replica.stub.Verify, VerifyRequest, wire.encode_request, self._take_reply, on_end)
        replica.calls.add(self._call)

    @property
    def is_waiting(self) -> bool:
        """Whether the target is waiting for the next round, as far as is known here."""
        return self.passes_in_round == 1 and self._wait_ms > 0

    def verifying(self, sequences: Sequence[RunningSequence]) -> PackedTrees:
        """What is left of the trees that have been sent for these sequences, and not yet verified."""
        return self.unverified.ahead_of([each.id for each in sequences], [each.tokens for each in sequences])

    def open(self, sequence: RunningSequence, wanted_states: HiddenStateIndices) -> None:
        opened = VerifyOpen(
            OpenedSequence(sequence.id, replace(sequence.opening, prediction=()), sequence.choice.options.metadata),
            output_fingerprint=sequence.model.target.output_fingerprint,
            suspect=sequence.suspect,
            prompt_states=wanted_states.rows == Rows.ALL,
        )
        request = VerifyRequest(opened=[opened])
        if wanted_states.taps:
            sequence.wanted_states = request.wanted_states[sequence.id] = wanted_states
        if not sequence.suspect:
            sequence.limit = request.limits[sequence.id] = len(sequence.tokens) + (0 if sequence.fixed else _LEAD)
        self._call.send(request)

    def start_suspect(self, sequence: RunningSequence) -> None:
        """No other sequence starts until it has had its passes, so these wait for no proposal."""
        self.set_limit(sequence, SUSPECT_PASSES - 1 if sequence.fixed else _LEAD)

    def want_states(self, sequence: RunningSequence, indices: HiddenStateIndices) -> None:
        if indices != sequence.wanted_states:
            sequence.wanted_states = self._call.next.wanted_states[sequence.id] = indices

    def offer(self, sequences: Sequence[RunningSequence], proposals: Proposals) -> None:
        """Each tree is for its sequence's next pass. One that is held for its tree is given that pass."""
        if self._call.next.proposals:
            self._call.seal()
        self._call.next.proposals = proposals
        for sequence in sequences:
            if sequence.fixed and len(sequence.tokens) > sequence.limit:
                self.set_limit(sequence, 0)
        self.unverified = Proposals.joined([self.unverified, proposals]) if self.unverified else proposals

    def send_round(self, unheld: Mapping[int, RunningSequence], wait_ms: float) -> None:
        """End the target's wait, and tell it how long to wait after its next pass."""
        self.round += 1
        self.passes_in_round, self._wait_ms = 0, wait_ms
        self._call.next.round, self._call.next.wait_ms = self.round, wait_ms
        self.extend_limits(unheld)

    def extend_limits(self, unheld: Mapping[int, RunningSequence], only_if_near: bool = False) -> None:
        # A suspect has no limit until the target admits it.
        low = [each for each in unheld.values() if each.limit - len(each.tokens) < _WORTH_EXTENDING and each.passes]
        if not only_if_near or any(each.limit - len(each.tokens) < _NEAR for each in low):
            for sequence in low:
                self.set_limit(sequence, _LEAD)

    def set_limit(self, sequence: RunningSequence, lead: int) -> None:
        """A lead of 0 gives one pass."""
        sequence.limit = self._call.next.limits[sequence.id] = len(sequence.tokens) + lead

    def close_sequence(self, sequence: RunningSequence) -> None:
        self._call.next.closed.append(sequence.id)

    def close(self) -> None:
        self.replica.calls.discard(self._call)
        self._call.close()

    def _take_reply(self, message: target_pb2.VerifyResponse) -> None:
        reply = wire.decode_reply(message)
        if reply.result and reply.result.round == self.round:
            self.passes_in_round += 1
            self.unverified = NO_PROPOSALS
        self._on_reply(reply)
