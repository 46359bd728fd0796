"""Which drafter each of a loop's sequences has. Whatever a drafter does, the worst that comes of it is no proposal."""

import asyncio
import logging
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial

from draftwire.hidden_states import NO_STATES, HiddenStates, Rows
from draftwire.info import DraftInfo
from draftwire.limits import MAX_TREE_NODES
from draftwire.proposal import Budget, Proposals, ProposeReply
from draftwire.rpc.calls import CANCELLED, Ending
from orchestrator.replicas.pool import Replica
from orchestrator.replicas.services import Services
from orchestrator.rounds.prompt_states import relay_prompt_states
from orchestrator.rounds.propose_stream import Answer, ProposeStream
from orchestrator.rounds.sequence import DraftState, RunningSequence
from orchestrator.rounds.verify_stream import VerifyStream

log = logging.getLogger(__name__)

_RETRY_SECONDS = 1.0
_SEARCH_SECONDS = 0.1  # between looks for a drafter, while there is none
_MAX_LOSSES = 2  # after which the request may be what kills them, and goes on without a drafter
_STUCK_SECONDS = 15.0  # a sequence that has been owed a proposal for this long gives up a drafter that looks healthy
_DOUBT_SECONDS = 1.0  # and this long one that does not, which may only be draining


class Drafters:
    def __init__(
        self,
        services: Services,
        target: VerifyStream,
        on_answer: Callable[[Answer], None],
        on_change: Callable[[], None],
    ) -> None:
        """`on_change` is told when a sequence has lost its drafter, or can be asked for at last."""
        self._services = services
        self._target = target
        self._on_answer = on_answer
        self._on_change = on_change
        self._streams: dict[Replica[DraftInfo], ProposeStream] = {}
        self._search_at = 0.0

    @property
    def are_awaited(self) -> bool:
        return any(stream.awaited for stream in self._streams.values())

    @property
    def are_drafting(self) -> bool:
        """Whether trees are awaited that will come soon, since no prompt has to be run for them first."""
        streams = self._streams.values()
        return any(stream.sequences[id].draft.answers for stream in streams for id in stream.awaited)

    @property
    def round_trip_ms(self) -> float:
        return max((replica.round_trip_ms for replica in self._streams), default=0.0)

    def choose(self, sequence: RunningSequence, heads_only: bool = False) -> Replica[DraftInfo] | None:
        """A drafter for a sequence that has none, if it may have one now and there is one."""
        state, now = sequence.draft, time.monotonic()
        if now < max(state.retry_at, self._search_at) or state.losses >= _MAX_LOSSES:
            return None
        replica = self._services.choose_drafter(sequence.opening, sequence.model, state.failed)
        if not replica or not replica.info:
            self._search_at = now + _SEARCH_SECONDS
            return None
        if heads_only and replica.info.hidden_state_indices.rows != Rows.ALL:
            return None
        return replica

    def attach(self, sequence: RunningSequence, replica: Replica[DraftInfo], with_prompt_states: bool = False) -> None:
        if replica not in self._streams:
            self._streams[replica] = ProposeStream(replica, self._take_reply, self._take_ending)
        stream = self._streams[replica]
        stream.open(sequence, self._target.info.model)
        self._target.want_states(sequence, stream.info.hidden_state_indices)
        if with_prompt_states and stream.info.hidden_state_indices.rows == Rows.ALL:
            relay = asyncio.create_task(relay_prompt_states(sequence.id, self._target.replica, replica))
            relay.add_done_callback(partial(self._end_relay, sequence.draft))
            sequence.draft.relay = relay

    def detach(self, sequence: RunningSequence) -> None:
        if stream := sequence.draft.stream:
            stream.close_sequence(sequence)
            if not stream.sequences:  # so that a service which is draining does not wait for it
                del self._streams[stream.replica]
                stream.close()

    def askable(self, sequences: Collection[RunningSequence]) -> list[RunningSequence]:
        """Those for which a proposal can be asked now. One that lacks a drafter is first given one."""
        if not self._streams and time.monotonic() < self._search_at:
            return []
        askable = []
        for sequence in sequences:
            if not sequence.passes:  # the first token waits for no proposal
                continue
            state = sequence.draft
            if not state.stream and (replica := self.choose(sequence)):
                self.attach(sequence, replica)
            if state.stream and not state.owed_since and not state.relay and len(sequence.tokens) > state.asked:
                askable.append(sequence)
        return askable

    def ask(self, wanted: Mapping[Budget, Sequence[RunningSequence]], verifying: Proposals | None) -> None:
        """With `verifying`, the target is in a pass with what is left of those trees."""
        for stream in self._streams.values():
            stream.awaited = set()
            for budget, everyone in wanted.items():
                if sequences := [each for each in everyone if each.draft.stream is stream]:
                    stream.ask(sequences, budget, verifying if sequences[0].is_planned else None)

    def forward(self, states: Mapping[int, HiddenStates]) -> None:
        for stream in self._streams.values():
            stream.forward(states)

    def drop_stuck(self, at_least: float) -> None:
        """A drafter that looks healthy is given `at_least` that many seconds for a proposal."""
        now = time.monotonic()
        for stream in list(self._streams.values()):
            for sequence in [each for each in stream.sequences.values() if each.draft.owed_since]:
                state = sequence.draft
                # It may only be slow at a long prompt, which it must begin again each time.
                is_stuck = now - state.owed_since > max(_STUCK_SECONDS * 2**state.stalls, at_least)
                if is_stuck or (stream.replica.problem and now - state.owed_since > _DOUBT_SECONDS):
                    state.stalls += is_stuck
                    self._give_up(stream, sequence, Ending("DEADLINE_EXCEEDED", "it does not answer"))

    def _take_reply(self, stream: ProposeStream, reply: ProposeReply) -> None:
        info, proposals = self._target.info, reply.proposals
        endings = {id: Ending.of(error) for id, error in reply.errors.items()}
        for tree, fault in proposals.trees.faults(info.model.vocab_size, MAX_TREE_NODES, not info.trees).items():
            endings[proposals.sequences[tree]] = Ending("INTERNAL", f"it sent nonsense: {fault}")
        for id in endings.keys() & stream.sequences.keys():
            self._give_up(stream, stream.sequences[id], endings[id])
        if answer := stream.answer_in(reply):
            self._on_answer(answer)
        else:
            self._on_change()

    def _take_ending(self, stream: ProposeStream, ending: Ending) -> None:
        for sequence in list(stream.sequences.values()):
            self._give_up(stream, sequence, ending)
        self._on_change()

    def _end_relay(self, state: DraftState, relay: asyncio.Task[None]) -> None:
        state.relay = None
        self._on_change()

    def _give_up(self, stream: ProposeStream, sequence: RunningSequence, ending: Ending) -> None:
        old, replica = sequence.draft, stream.replica
        if ending is not CANCELLED:
            log.warning("request %s lost drafter %s: %s", sequence.choice.name, replica.address, ending.details)
        has_died = ending.status == "UNAVAILABLE" and ending.is_death
        if ending.status == "UNAVAILABLE":
            replica.suspect(ending.details or "it is unavailable")
        self._services.drafters.failovers[sequence.model.name] += has_died
        self.detach(sequence)
        self._target.want_states(sequence, NO_STATES)
        sequence.draft = DraftState(
            retry_at=time.monotonic() + _RETRY_SECONDS,
            failed=replica.address,
            losses=old.losses + has_died,
            stalls=old.stalls,
        )
