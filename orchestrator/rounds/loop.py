"""The round loop of one target replica: propose, cut, verify, commit, for all its sequences at once.

The target never waits for this loop unless it is told to, so the loop is driven by what arrives:

    the target's result   ->  `_commit` it, let the planner observe it, and `_propose`
    a drafter's trees     ->  `_verify`: cut them, and send them to the target as the next round
"""

import asyncio
import time
from collections.abc import Callable, Sequence
from functools import partial

from draftwire.hidden_states import NO_STATES
from draftwire.info import TargetInfo
from draftwire.limits import MAX_TREE_NODES
from draftwire.packed_trees import PackedTrees, ints
from draftwire.proposal import Budget, Proposals
from draftwire.rpc.calls import Ending
from draftwire.verification import PassResult, VerifyReply
from orchestrator.images.sending import send_image
from orchestrator.planning.overlap import Mode
from orchestrator.planning.planner import Planner
from orchestrator.replicas.pool import Replica
from orchestrator.replicas.services import Services
from orchestrator.rounds.drafters import Drafters
from orchestrator.rounds.propose_stream import Answer
from orchestrator.rounds.sequence import FINISHED, RunningSequence
from orchestrator.rounds.table import SequenceTable
from orchestrator.rounds.timing import RoundClock, RoundTime
from orchestrator.rounds.verify_stream import VerifyStream

_SHORT_LEAD = 8  # tokens without a proposal, for a fixed shape whose drafter is missing or late
_LATE_PASSES = 4  # after which a drafter that has not answered no longer keeps the others from being asked
_TICK_SECONDS = 0.1
_ANY_TREE = Budget.chain(MAX_TREE_NODES)

Observer = Callable[[Sequence[RunningSequence | None], PassResult, RoundTime], None]


class RoundLoop:
    """It lives for as long as it has sequences, so that a target which is draining does not wait for it."""

    def __init__(
        self, replica: Replica[TargetInfo], services: Services, planner: Planner, timeout: float, observe: Observer
    ) -> None:
        """`timeout` is how many seconds a sequence with a fixed shape waits for its proposal."""
        self.is_open = True
        self._planner = planner
        self._timeout = timeout
        self._observe = observe
        self._table = SequenceTable()
        self._target = VerifyStream(replica, on_reply=self._take_reply, on_end=self._fail)
        self._drafters = Drafters(services, self._target, on_answer=self._verify, on_change=self._propose)
        self._clock = RoundClock()
        self._tick()

    def add(self, sequence: RunningSequence) -> None:
        self._table.add(sequence)
        self._target.replica.sequences += 1
        self._planner.set_load(self._target.replica.load)
        drafter = None
        if sequence.fixed or (sequence.is_planned and self._planner.could_draft):
            # A head cannot catch up on a prompt later, as other drafters can.
            is_resting = sequence.is_planned and self._planner.mode == Mode.PLAIN
            drafter = self._drafters.choose(sequence, heads_only=is_resting)
        if not drafter or not drafter.info:
            self._target.open(sequence, NO_STATES)
            return
        shares_cores = drafter.info.model.shares_cores_with(self._target.info.model)
        if len(self._table) == 1 and sequence.is_planned and self._planner.mode == Mode.WAIT:
            # Before the opening, since a round that came during the prompt's pass would count from the next.
            self._target.send_round({}, self._planner.first_wait_ms(shares_cores))
        self._target.open(sequence, drafter.info.hidden_state_indices)
        # On the target's cores its prompt would delay the first token, so it gets the sequence when it is first asked.
        if not shares_cores:
            self._drafters.attach(sequence, drafter, with_prompt_states=True)

    def remove(self, sequence: RunningSequence, ending: Ending) -> None:
        if not sequence.ending:
            self._end(sequence, ending)
            self._propose()  # the target may have been waiting for this one's proposal

    def _take_reply(self, reply: VerifyReply) -> None:
        for sequence in self._table.among(reply.admitted):
            self._target.start_suspect(sequence)
        for sequence in self._table.among(reply.prompt_logprobs):
            sequence.prompt_logprobs += reply.prompt_logprobs[sequence.id]
        for sequence in self._table.among(reply.wanted_images):
            data = sequence.choice.options.image_files[reply.wanted_images[sequence.id]]
            send_image(self._target.replica, sequence.id, data, on_failure=partial(self.remove, sequence))
        if reply.hidden_states:
            self._drafters.forward(reply.hidden_states)
        if reply.result:
            self._commit(reply.result)
        for sequence in self._table.among(reply.errors):
            self.remove(sequence, Ending.of(reply.errors[sequence.id]))

    def _commit(self, result: PassResult) -> None:
        sequences = self._table.commit(result)
        planned = new = 0
        for sequence in filter(None, sequences):
            planned += sequence.is_planned
            new += sequence.draft.answers <= 1
            if sequence.has_finished:
                self._end(sequence, FINISHED)
        if result.timing and result.timing.prefill_rows:
            # A prompt's time says nothing about a round's, and more sequences are about to share the passes.
            self._planner.set_load(max(self._target.replica.load, 1))
        else:
            half = len(sequences) / 2
            self._planner.observe(result, is_planned=planned > half, has_new_prompts=new > half)
        times = self._clock.end(result)  # before the next round begins, which the drafter's time is a part of
        self._propose()
        # Only now, so that the next round's messages leave before any text is made.
        self._observe(sequences, result, times)
        # On a busy target, making the text would hold up the proposals, so it waits until they have been passed on.
        if not (self._table.is_paced and self._drafters.are_awaited):
            self._table.wake_readers()

    def _propose(self) -> None:
        """Ask for whatever proposals are now of use, and let the target go on where it has nothing to wait for."""
        if not self.is_open:
            return
        wanted = self._fixed_shapes_to_ask()
        if planned := self._planned_to_ask():
            wanted[self._planner.budget()] = planned
        if wanted:
            self._drafters.ask(wanted, self._target.unverified if self._planner.mode == Mode.AHEAD else None)
        if not self._target.is_waiting:
            self._target.extend_limits(self._table.unheld, only_if_near=True)
        elif not self._drafters.are_awaited:
            self._target.send_round(self._table.unheld, wait_ms=0.0)

    def _verify(self, answer: Answer) -> None:
        self._planner.observe_proposals(answer.latency_ms, answer.compute_ms)
        ids, tokens = answer.proposals.sequences, [sequence.tokens for sequence in answer.sequences]
        trees = self._cut(answer.sequences, answer.proposals.ahead_of(ids, tokens))
        self._target.offer(answer.sequences, Proposals(ids, list(map(len, tokens)), trees))
        if answer.was_awaited and not self._drafters.are_awaited:
            mode = self._mode()
            self._target.send_round(self._table.unheld, self._planner.wait_ms(mode))
            self._clock.send(self._target.round, answer.compute_ms, is_ahead=mode == Mode.AHEAD)
        self._propose()
        self._table.wake_readers()

    def _cut(self, sequences: Sequence[RunningSequence], trees: PackedTrees) -> PackedTrees:
        """A fixed shape only has to keep to its budget. The planner cuts the other trees together."""
        if any(sequence.fixed for sequence in sequences):
            budgets = [sequence.fixed or _ANY_TREE for sequence in sequences]
            most_nodes, most_depths = [each.max_nodes for each in budgets], [each.max_depth for each in budgets]
            trees = trees.within(ints(most_nodes), ints(most_depths))
        planned = [place for place, sequence in enumerate(sequences) if sequence.is_planned]
        if not planned:
            return trees
        verifying = None if self._target.is_waiting else self._target.verifying([sequences[at] for at in planned])
        return trees.replaced(planned, self._planner.cut(trees.take(planned), verifying))

    def _planned_to_ask(self) -> list[RunningSequence]:
        mode = self._planner.mode
        if mode == Mode.PLAIN or (mode == Mode.WAIT and not self._target.passes_in_round):
            return []
        # A newcomer waits for the others' next round, or the drafter would take its steps twice in every pass.
        if self._drafters.are_drafting and self._target.passes_in_round < _LATE_PASSES:
            return []
        askable = self._drafters.askable(self._table.planned.values())
        if mode == Mode.WAIT or not self._target.unverified.trees.nodes:
            return askable
        # A head cannot guess how a pass with a tree will end, so its sequences take turns.
        blind = [each for each in askable if each.draft.stream and not each.draft.stream.info.drafts_ahead]
        if not blind:
            return askable
        counts = self._target.verifying(blind).counts.tolist()
        busy = {sequence for sequence, count in zip(blind, counts, strict=True) if count}
        return [sequence for sequence in askable if sequence not in busy]

    def _fixed_shapes_to_ask(self) -> dict[Budget, list[RunningSequence]]:
        """Of the sequences that the target is holding. One whose proposal cannot come in time goes on without."""
        held = [each for each in self._table.held.values() if each.passes and len(each.tokens) > each.limit]
        if not held:
            return {}
        wanted: dict[Budget, list[RunningSequence]] = {}
        askable, now = set(self._drafters.askable(held)), time.monotonic()
        for sequence in held:
            has_room = len(sequence.tokens) + 1 < sequence.opening.max_length
            if sequence.fixed and has_room and sequence in askable:
                wanted.setdefault(sequence.fixed, []).append(sequence)
                continue
            sequence.held_since = sequence.draft.owed_since or sequence.held_since or now
            if not has_room or not sequence.draft.stream or now > sequence.held_since + self._timeout:
                self._target.set_limit(sequence, _SHORT_LEAD)
        return wanted

    def _mode(self) -> Mode:
        """The planner's, unless every sequence is held for a proposal anyway."""
        if not self._table.unheld:
            return Mode.WAIT
        return self._planner.mode if self._table.planned else Mode.PLAIN

    def _tick(self) -> None:
        """For what no message will bring about."""
        seconds = min(_TICK_SECONDS, max(self._timeout / 2, 0.001))
        self._timer = asyncio.get_running_loop().call_later(seconds, self._tick)
        self._planner.target_round_trip_ms = self._target.replica.round_trip_ms
        self._planner.drafter_round_trip_ms = self._drafters.round_trip_ms or self._planner.drafter_round_trip_ms
        self._drafters.drop_stuck(at_least=self._timeout)
        self._propose()
        # A long tree can use up a limit in the very pass after which the target waits for a round that never comes.
        self._target.extend_limits(self._table.unheld, only_if_near=True)
        self._table.wake_readers()

    def _end(self, sequence: RunningSequence, ending: Ending) -> None:
        self._table.remove(sequence)
        self._target.replica.sequences -= 1
        self._drafters.detach(sequence)
        self._target.close_sequence(sequence)
        sequence.ending = ending
        sequence.wake()
        if not self._table:
            self.is_open = False
            self._target.close()
            self._timer.cancel()

    def _fail(self, ending: Ending) -> None:
        for sequence in self._table.all():
            self._end(sequence, ending)
