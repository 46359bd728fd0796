"""The draft service's loop: grow a tree for every sequence that is asked for, all in the same steps."""

import logging
import time
from collections import deque
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import dataclass, field, replace

from draft_service.drafters.base.drafter import Drafter
from draft_service.tree.agreement import AgreementWatch
from draft_service.tree.calibration import Calibration
from draft_service.tree.growth import TreeBuilder
from draft_service.tree.sequence import DraftSequence
from draftwire.engine.engine import Engine
from draftwire.errors import DraftwireError, require
from draftwire.hidden_states import HiddenStates
from draftwire.info import Load
from draftwire.limits import MAX_VOCABULARY
from draftwire.packed_trees import PackedTrees
from draftwire.proposal import Ask, Budget, Proposals, ProposeOpen, ProposeReply, ProposeRequest
from draftwire.tree import validate_tokens

log = logging.getLogger(__name__)

_QUIET_SECONDS = 0.001  # after a reply, so that work which can wait does not keep the GIL from the thread that sends it
_MOST_UNJUDGED = 16
_MOST_POSTPONED = 4  # rounds for which learning waits for a quiet moment, which a busy drafter never has
_NOTHING = Budget()


@dataclass(eq=False)
class Caller:
    """An orchestrator's stream, as the engine's thread sees it."""

    send: Callable[[ProposeReply], None]
    sequences: dict[int, DraftSequence] = field(default_factory=dict)


class Proposer:
    """Only `load`, `problems` and `close` are for other threads than the engine's."""

    def __init__(self, drafter: Drafter, pass_timeout: float | None = None) -> None:
        self.drafter = drafter
        self._pass_timeout = pass_timeout
        self._names: dict[DraftSequence, tuple[Caller, int]] = {}
        self._asked: dict[DraftSequence, Ask] = {}
        self._unprepared: set[DraftSequence] = set()  # they have news, or were behind
        self._has_new_asks = False
        self._quiet_until = 0.0
        self._unjudged: deque[TreeBuilder] = deque(maxlen=_MOST_UNJUDGED)
        self._may_learn = False
        self._postponed = 0
        self._calibration = Calibration()
        self._agreement = AgreementWatch(drafter.info.model.name, is_head=bool(drafter.info.hidden_state_indices.taps))
        self.engine = Engine(self)

    def load(self) -> Load:
        return self.drafter.scheduler.load() if self.drafter.scheduler else Load()

    def problems(self) -> AsyncIterator[str] | None:
        if not self.drafter.scheduler:
            return None
        from draftwire.engine.health import Watchdog  # imports torch, which the suffix drafter does without

        return Watchdog(self.engine, self.drafter.scheduler, self._pass_timeout).problems()

    def close(self) -> None:
        self.engine.close()

    def receive(self, caller: Caller, request: ProposeRequest) -> None:
        for opened in request.opened:
            self._guarded(caller, opened.sequence.id, self._open, opened)
        for id, tokens in request.tokens.items():
            self._guarded(caller, id, self._extend, tokens)
        for id, states in request.hidden_states:
            self._guarded(caller, id, self._receive_states, states)
        for ask in request.asks:
            sequences = [caller.sequences[id] for id in ask.sequences if id in caller.sequences]
            self._asked.update(dict.fromkeys(sequences, self._feasible(ask)))
            self._has_new_asks = True
        for id in request.closed:
            self._remove(caller, id)

    def hang_up(self, caller: Caller) -> None:
        for id in list(caller.sequences):
            self._remove(caller, id)

    def delay(self) -> float | None:
        if self._has_new_asks:
            return 0.0
        if self._unprepared or self._may_learn:
            return self._quiet_until - time.monotonic()
        return None

    def step(self) -> None:
        """Answer what can be answered. Failing that, learn from the last trees, and work on the prompts."""
        started = time.monotonic()
        sequences = sorted(self._unprepared | self._asked.keys(), key=lambda sequence: sequence.number)
        budgets = [self._asked[each].budget if each in self._asked else _NOTHING for each in sequences]
        self._has_new_asks = False
        involved = sequences
        try:
            behind = self.drafter.prepare(sequences, budgets)
            self._unprepared = set(behind)
            if ready := [each for each in sequences if each in self._asked and each not in self._unprepared]:
                for batch in self.drafter.batches(involved := ready, [self._asked[each].budget for each in ready]):
                    self._propose(involved := batch, started)
            # However often it is asked, a drafter must get through its prompts.
            if behind:
                self.drafter.catch_up(involved := behind)
        except Exception as error:
            log.exception("a pass failed")
            self._fail_all(involved, f"the model's pass failed: {error!r}")
        else:
            self._postponed += 1
            if not ready or self._postponed >= _MOST_POSTPONED:
                self._learn()

    def _propose(self, sequences: list[DraftSequence], started: float) -> None:
        asks = [self._asked.pop(sequence) for sequence in sequences]
        ahead = [ask.verifying is not None for ask in asks]
        verifying = self._verifying(sequences, asks) if any(ahead) else PackedTrees.empty(len(sequences))
        builder = TreeBuilder(sequences, [ask.budget for ask in asks], verifying, ahead, self._calibration)
        self.drafter.grow(builder)
        proposals = Proposals([self._names[each][1] for each in sequences], builder.bases, builder.proposals())
        places: dict[Caller, list[int]] = {}
        for place, sequence in enumerate(sequences):
            places.setdefault(self._names[sequence][0], []).append(place)
        for caller, own in places.items():
            caller.send(ProposeReply(proposals.take(own), 1e3 * (time.monotonic() - started)))
        self._may_learn = bool(self._unjudged)
        self._unjudged.append(builder)
        self._quiet_until = time.monotonic() + _QUIET_SECONDS

    def _verifying(self, sequences: list[DraftSequence], asks: list[Ask]) -> PackedTrees:
        """Ids are the callers' own, so the trees are looked up by the sequences' numbers."""
        parts = []
        for ask, sequence in {id(ask): (ask, each) for ask, each in zip(asks, sequences, strict=True)}.values():
            if ask.verifying:
                known = self._names[sequence][0].sequences
                numbers = [known[id].number if id in known else -1 for id in ask.sequences]
                parts.append(replace(ask.verifying, sequences=numbers))
        numbers, tokens = [each.number for each in sequences], [each.tokens for each in sequences]
        return Proposals.joined(parts).ahead_of(numbers, tokens)

    def _learn(self) -> None:
        """From the trees whose sequences have gone on since."""
        self._may_learn, self._postponed = False, 0
        for builder in list(self._unjudged):
            if any(len(each.tokens) > base for each, base in zip(builder.sequences, builder.bases, strict=True)):
                self._unjudged.remove(builder)
                self._agreement.observe(builder.learn())

    def _feasible(self, ask: Ask) -> Ask:
        scheduler, budget = self.drafter.scheduler, ask.budget
        if scheduler and not scheduler.runner.capabilities.trees:
            budget = replace(budget, max_children=1, suffix_matches=False)
        return Ask(ask.sequences, budget, ask.verifying if self.drafter.info.drafts_ahead else None)

    def _guarded(self, caller: Caller, id: int, action: Callable[..., None], argument: object) -> None:
        """What is wrong with one sequence ends that sequence alone."""
        try:
            action(caller, id, argument)
        except DraftwireError as error:
            self._remove(caller, id)
            caller.send(ProposeReply(errors={id: error}))

    def _open(self, caller: Caller, id: int, opened: ProposeOpen) -> None:
        vocab_size = opened.vocab_size or self.drafter.info.model.vocab_size or MAX_VOCABULARY
        require(vocab_size <= MAX_VOCABULARY, f"vocab_size must be from 1 to {MAX_VOCABULARY}")
        opened.sequence.opening.validate(vocab_size)
        caller.sequences[id] = sequence = self.drafter.open(opened.sequence.opening, vocab_size)
        if opened.max_read_tokens:
            sequence.shorten(opened.max_read_tokens)
        self._names[sequence] = caller, id
        self._unprepared.add(sequence)

    def _extend(self, caller: Caller, id: int, tokens: list[int]) -> None:
        if sequence := caller.sequences.get(id):
            require(len(sequence.tokens) + len(tokens) <= sequence.opening.max_length, "the tokens go past max_length")
            if max(tokens, default=0) >= sequence.vocab_size:
                validate_tokens(tokens, sequence.vocab_size, "the committed tokens")
            sequence.extend(tokens)
            self._unprepared.add(sequence)

    def _receive_states(self, caller: Caller, id: int, states: HiddenStates) -> None:
        if sequence := caller.sequences.get(id):
            info = self.drafter.info
            require(info.hidden_state_indices.taps, "this drafter reads no hidden states")
            states.validate(len(info.hidden_state_indices.taps), info.model.hidden_size)
            require(states.end <= sequence.opening.max_length, "the hidden states go past max_length")
            if states.start >= sequence.states_end:  # a prompt's can be overtaken, and are then of no use
                sequence.states_end = states.end
                sequence.receive(states)
                self._unprepared.add(sequence)

    def _remove(self, caller: Caller, id: int) -> None:
        if sequence := caller.sequences.pop(id, None):
            del self._names[sequence]
            self._asked.pop(sequence, None)
            self._unprepared.discard(sequence)
            self.drafter.close(sequence)

    def _fail_all(self, sequences: Sequence[DraftSequence], cause: str) -> None:
        for sequence in sequences:
            caller, id = self._names[sequence]
            self._remove(caller, id)
            caller.send(ProposeReply(errors={id: DraftwireError(cause)}))
        self._has_new_asks = bool(self._asked)
