"""A loop's stream to one drafter: what it has been told of each sequence, and which proposals it owes."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from draftwire.hidden_states import HiddenStates, Rows
from draftwire.info import DraftInfo, ModelInfo
from draftwire.limits import CHUNK_BYTES
from draftwire.proposal import Ask, Budget, Proposals, ProposeOpen, ProposeReply, ProposeRequest
from draftwire.rpc.calls import Call, Ending
from draftwire.sampling import OpenedSequence
from draftwire.wire import draft as wire
from orchestrator.replicas.pool import Replica
from orchestrator.rounds.prompt_states import hurry
from orchestrator.rounds.sequence import RunningSequence

_HELD_CHUNKS = 16  # of a sequence's hidden states, which wait for a message that has to be sent anyway
_MESSAGE_BYTES = 8 * CHUNK_BYTES  # of hidden states, after which a message takes no more
_READ_ON_SHARED_CORES = 512  # of a prompt's tokens; docs/drafters.md has the trade


@dataclass(frozen=True)
class Answer:
    sequences: list[RunningSequence]
    proposals: Proposals
    compute_ms: float
    latency_ms: float | None  # unless the drafter first had their prompts to run
    was_awaited: bool  # it is this drafter's first answer to the latest round


class ProposeStream:
    def __init__(
        self,
        replica: Replica[DraftInfo],
        on_reply: Callable[["ProposeStream", ProposeReply], None],
        on_end: Callable[["ProposeStream", Ending], None],
    ) -> None:
        assert replica.info
        self.replica = replica
        self.info = replica.info
        self.sequences: dict[int, RunningSequence] = {}
        self.awaited: set[int] = set()  # the sequences of the latest round, until one of them is answered
        self._state_bytes = 0  # since it last sealed a message for their sake
        self._call = Call(
            replica.stub.Propose,
            ProposeRequest,
            wire.encode_request,
            on_reply=lambda message: on_reply(self, wire.decode_reply(message)),
            on_end=lambda ending: on_end(self, ending),
        )

    def open(self, sequence: RunningSequence, target: ModelInfo) -> None:
        self.sequences[sequence.id] = sequence
        self.replica.sequences += 1
        sequence.draft.stream, sequence.draft.told = self, len(sequence.tokens)
        opening = replace(
            sequence.opening,
            tokens=tuple(sequence.tokens),
            frame=None,  # a drafter follows no grammar
            tokenizer_fingerprint=target.tokenizer_fingerprint,
        )
        opened = OpenedSequence(sequence.id, opening, sequence.choice.options.metadata)
        is_dear = sequence.is_planned and self.info.model.shares_cores_with(target)
        most = _READ_ON_SHARED_CORES if is_dear else 0
        self._call.send(ProposeRequest(opened=[ProposeOpen(opened, target.vocab_size, most)]))

    def ask(self, sequences: list[RunningSequence], budget: Budget, verifying: Proposals | None) -> None:
        """With `verifying`, the target is in a pass with what is left of those trees."""
        ids, now = [sequence.id for sequence in sequences], time.monotonic()
        for sequence in sequences:
            self._tell(sequence)
            sequence.draft.asked, sequence.draft.owed_since = len(sequence.tokens), now
        if verifying is not None:
            tokens = [sequence.tokens for sequence in sequences]
            verifying = Proposals(ids, list(map(len, tokens)), verifying.ahead_of(ids, tokens))
        self._call.next.asks.append(Ask(ids, budget, verifying))
        self.awaited.update(ids)

    def forward(self, states: Mapping[int, HiddenStates]) -> None:
        """Take those of a pass's hidden states that are for this drafter. One that lags loses the oldest."""
        indices, is_lagging = self.info.hidden_state_indices, self._call.is_lagging
        for id in self.sequences.keys() & states.keys():
            sequence = self.sequences[id]
            state = sequence.draft
            if states[id].shape[1] != len(indices.taps):  # they were on their way to the sequence's last drafter
                continue
            if indices.rows == Rows.LAST:
                state.states.clear()
            state.states.append(states[id])
            if state.relay and not sequence.passes:
                hurry(state.relay)
            if len(state.states) >= _HELD_CHUNKS and not state.relay and not is_lagging:
                self._tell(sequence)
            while len(state.states) > _HELD_CHUNKS and sum(len(each.data) for each in state.states) > CHUNK_BYTES:
                del state.states[0]

    def answer_in(self, reply: ProposeReply) -> Answer | None:
        """The reply's trees that were owed, which now are not."""
        proposals, now = reply.proposals, time.monotonic()
        places, sequences, asked_at, first_asked_at = [], [], 0.0, now
        for place, (id, base) in enumerate(zip(proposals.sequences, proposals.bases, strict=True)):
            sequence = self.sequences.get(id)
            if sequence and (state := sequence.draft).owed_since and state.asked <= base <= state.told:
                places.append(place)
                sequences.append(sequence)
                if state.owed_since > asked_at and state.answers:
                    asked_at = state.owed_since
                if state.owed_since < first_asked_at:
                    first_asked_at = state.owed_since
                state.owed_since, state.losses = 0.0, 0
                state.answers += 1
        if not sequences:
            return None
        was_awaited = not self.awaited.isdisjoint(sequence.id for sequence in sequences)
        if was_awaited:
            self.awaited = set()
        # The planner makes the target wait by this time, so the drafter's word is taken only as far as it can be true.
        compute_ms = min(reply.compute_ms, 1e3 * (now - first_asked_at)) if reply.compute_ms >= 0 else 0.0
        latency_ms = 1e3 * (now - asked_at) if asked_at else None
        return Answer(sequences, proposals.take(places), compute_ms, latency_ms, was_awaited)

    def close_sequence(self, sequence: RunningSequence) -> None:
        """The drafter is told how the sequence ended, which serves it in later ones."""
        sequence.draft.states.clear()
        self._tell(sequence)
        self._call.next.closed.append(sequence.id)
        del self.sequences[sequence.id]
        self.awaited.discard(sequence.id)
        self.replica.sequences -= 1
        sequence.draft.stream = None
        if sequence.draft.relay:
            sequence.draft.relay.cancel()

    def close(self) -> None:
        self._call.close()

    def _tell(self, sequence: RunningSequence) -> None:
        state, request = sequence.draft, self._call.next
        request.tokens.setdefault(sequence.id, []).extend(sequence.tokens[state.told :])
        state.told = len(sequence.tokens)
        if state.states:
            for states in state.states:
                request.hidden_states.append((sequence.id, states))
                self._state_bytes += len(states.data)
            state.states = []
            if self._state_bytes > _MESSAGE_BYTES:
                self._state_bytes = 0
                self._call.seal()
