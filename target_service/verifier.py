"""The target's loop: gather the sequences that are due, run one pass, walk their trees, and reply."""

import logging
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import partial
from typing import Any

import numpy as np

from draftwire.engine.engine import Engine
from draftwire.engine.models.towers.tower import Tower
from draftwire.engine.sampling.constraints import Constraints
from draftwire.engine.sampling.draws import Constraint
from draftwire.engine.scheduler import RETRY_SECONDS, Scheduler
from draftwire.errors import DraftwireError, InvalidRequestError, UnavailableError
from draftwire.info import TargetInfo
from draftwire.packed_trees import ints
from draftwire.verification import PassTiming, VerifyReply, VerifyRequest
from target_service.caller import Caller
from target_service.forward_pass import ForwardPass
from target_service.images import ImageEncoder
from target_service.sequence import TargetSequence
from target_service.table import SequenceTable
from target_service.walk import Walk

log = logging.getLogger(__name__)

_IMAGE_SHARE = 2.0  # times the last pass, for which an image is encoded before the next
_GRAMMAR_SHARE = 0.5  # of a pass's time, that its reply waits for grammars; a slower one has a reply of its own
_GRAMMAR_SECONDS = 0.003  # and at least this long


class Verifier:
    """All its methods but `close` are for the engine's thread."""

    def __init__(
        self,
        scheduler: Scheduler,
        info: TargetInfo,
        constraints: Constraints,
        max_sequences: int,
        tower: Tower | None = None,
    ) -> None:
        self.table = SequenceTable(scheduler)
        self.images: ImageEncoder | None = None
        if tower:
            self.images = ImageEncoder(tower, self.table, keeps=scheduler.runner.capabilities.prefix_reuse)
        self._encoded_rows = 0  # since the last pass
        self._pass_seconds = 0.0
        self._scheduler = scheduler
        self._info = info
        self._short_context = scheduler.runner.capabilities.short_context
        self._constraints = constraints
        # A thread for each sequence that waits for its grammar, so that a slow one holds up no other.
        self._grammar_threads = ThreadPoolExecutor(max_sequences, "grammar")
        self._last_pass_ended = 0.0
        self._ahead: ForwardPass | None = None  # that the device began as soon as the last one had ended
        self._unsent: list[tuple[Caller, VerifyReply]] = []
        self.engine = Engine(self)

    def receive(self, caller: Caller, request: VerifyRequest) -> None:
        for sequence in self.table.receive(caller, request):
            if sequence.opening.constrained:
                building = self._grammar_threads.submit(self._build_constraint, sequence)
                self._resume_after(sequence, building, partial(setattr, sequence, "constraint"))

    def close(self) -> None:
        # Only after the messages that have come, since those may still need a thread.
        self.engine.call(partial(self._grammar_threads.shutdown, wait=False))
        self.engine.close()
        self._constraints.close()

    def delay(self) -> float | None:
        delay = self.table.delay()
        if self._ahead and not all(sequence.ended for sequence in self._ahead.decoding):
            return 0.0
        self._ahead = None
        if delay is None or delay > 0:
            self._send_results()
        return 0.0 if self.images and self.images.has_work() else delay

    def step(self) -> None:
        ahead, self._ahead = self._ahead, None
        if self.images and not ahead and self.images.has_work() and not self._encode_images(self.images):
            return
        started = self._last_pass_ended if ahead else time.monotonic()
        current = ahead or self._gather()
        self._send_results()
        if not current.batch:
            self.table.blocked_until = started + RETRY_SECONDS
            return
        try:
            if not ahead:
                current.run()
            walks = self._walk(current, started)
        except Exception as error:
            log.exception("a pass failed")
            self._fail_all(current.sequences, f"the model's pass failed: {error!r}")
            return
        ended = time.monotonic()
        self._scheduler.observe(ended - started, current.prefill_rows)
        timing = PassTiming(
            sequences=len(current.decoding),
            nodes=current.trees.nodes,
            prefill_rows=current.prefill_rows + self._encoded_rows,
            idle_ms=1e3 * (started - (self._last_pass_ended or started)),
            compute_ms=1e3 * (ended - started),
        )
        self._encoded_rows = 0
        if not current.prefill_rows:
            self._pass_seconds = ended - started
        self._conclude(current, walks, timing)
        self.table.passes_since_round += 1
        self._last_pass_ended = ended if self.table.sequences else 0.0

    def _encode_images(self, images: ImageEncoder) -> bool:
        """For a part of the time, if a pass is due, and for one slice otherwise. Says whether one is."""
        delay = self.table.delay()
        is_due = delay is not None and delay <= 0
        self._send_results()
        self._encoded_rows += images.work(_IMAGE_SHARE * self._pass_seconds if is_due else 0.0)
        return is_due

    def _gather(self) -> ForwardPass:
        due, most_slots = self.table.due(), self._scheduler.max_slots
        trees = self.table.take_trees(due)
        lengths = ints([len(sequence.tokens) for sequence in due])
        if self._short_context:
            for sequence in due:
                self._scheduler.choose_rope_factors(sequence, len(sequence.tokens))
        if trees.nodes:
            room = ints([self._longest_in_one_pass(sequence) for sequence in due]) - lengths
            trees = trees.within(np.minimum(most_slots - lengths, self._info.max_tree_nodes), max_depths=room)
        granted = self._scheduler.reserve(due, (trees.counts + lengths).tolist())
        if self.images:
            runner, supply = self._scheduler.runner, self.images.supply
            granted = [each for each in granted if not each.images or supply(each, runner.length(each.number))]
        own_trees = trees if len(granted) == len(due) else trees.take(_places_among(due, set(granted)))
        current = ForwardPass(self._scheduler, self._info, granted, own_trees)
        if trees.nodes and len(current.decoding) < len(due):
            places = _places_among(due, set(due) - set(current.decoding))
            self.table.return_trees([due[place] for place in places], trees.take(places))
        return current

    def _longest_in_one_pass(self, sequence: TargetSequence) -> int:
        """A pass runs a sequence with one of LongRoPE's two sets of factors, so a tree must not outgrow the short."""
        max_length = sequence.opening.max_length
        return min(max_length, self._short_context) if sequence.short_rope else max_length

    def _walk(self, current: ForwardPass, started: float) -> dict[int, Walk]:
        """By each sequence's place in the pass. One whose grammar is slow or fails is left out, and concluded later."""
        walker, decoding = current.walker(), current.decoding
        if self._may_run_ahead(current):
            following = ForwardPass(self._scheduler, self._info, decoding, current.trees)
            walks = walker.walk_together(range(len(decoding)), following.sample_and_run)
            self._ahead = following
            return walks
        slow = {
            place: self._grammar_threads.submit(walker.walk_alone, place)
            for place, sequence in enumerate(decoding)
            if sequence.constraint
        }
        free = [place for place in range(len(decoding)) if place not in slow and not decoding[place].ended]
        walks = walker.walk_together(free)
        if slow:
            current.wait_for_device()  # or a pass in which nothing has been sampled yet would seem to take no time
            wait(slow.values(), max(_GRAMMAR_SHARE * (time.monotonic() - started), _GRAMMAR_SECONDS))
        for place, walking in slow.items():
            if walking.done() and not walking.exception():
                walks[place] = walking.result()
            else:
                self._resume_after(decoding[place], walking, partial(self._conclude_late, current, place))
        return walks

    def _may_run_ahead(self, current: ForwardPass) -> bool:
        """A pass that starts early can take in no proposal and no other sequence."""
        if not self._scheduler.runner.capabilities.runs_ahead or self.table.expects_proposals():
            return False
        if self.images and self.images.has_work():
            return False
        return self.table.due() == current.decoding and current.reserve_ahead()

    def _conclude(self, current: ForwardPass, walks: dict[int, Walk], timing: PassTiming | None) -> None:
        replies, failures = current.commit(walks)
        for caller, reply in replies.items():
            assert reply.result
            reply.result.round = current.rounds[caller]
            reply.result.timing = timing
            if reply.result.round == caller.round:
                caller.start_waiting()
            self._unsent.append((caller, reply))
        for place in walks:
            if current.decoding[place].ended:
                self.table.remove(current.decoding[place])
        for sequence, error in failures.items():
            if isinstance(error, InvalidRequestError):
                self.table.fail(sequence, error)
            else:
                self._fail_all([sequence], str(error))

    def _send_results(self) -> None:
        """Only once the next pass is ready to start, if one is due, or sending them would keep the device idle."""
        for caller, reply in self._unsent:
            caller.send(reply)
        self._unsent.clear()

    def _conclude_late(self, current: ForwardPass, place: int, walk: Walk) -> None:
        self._conclude(current, {place: walk}, timing=None)

    def _fail_all(self, sequences: Sequence[TargetSequence], cause: str) -> None:
        """A sequence is told to try elsewhere, unless it was alone and the model still works."""
        for sequence in sequences:
            self._scheduler.release(sequence)
        self._scheduler.trial()
        is_to_blame = len(sequences) == 1 and not self._scheduler.failed_trial
        for sequence in sequences:
            self.table.fail(sequence, DraftwireError(cause) if is_to_blame else UnavailableError(cause))

    def _build_constraint(self, sequence: TargetSequence) -> Constraint:
        opening = sequence.opening
        constraint = self._constraints.build(opening)
        for token in opening.tokens[opening.prompt_length :]:
            constraint.commit(token)
        constraint.allowed()  # a schema that cannot be followed is refused before its prompt runs
        return constraint

    def _resume_after(self, sequence: TargetSequence, work: Future[Any], then: Callable[[Any], None]) -> None:
        """The sequence sits out the passes until another thread has done this work for it."""

        def resume(done: Future[Any]) -> None:
            if sequence.ended:
                return
            sequence.busy = False
            self.table.blocked_until = 0.0  # it may have the memory that the others lack
            error = done.exception()
            if isinstance(error, DraftwireError):
                self.table.fail(sequence, error)
            elif error:
                log.error("a grammar failed", exc_info=error)
                self.table.fail(sequence, DraftwireError(f"internal error: {type(error).__name__}"))
            else:
                then(done.result())

        sequence.busy = True
        work.add_done_callback(partial(self.engine.call, resume))


def _places_among(sequences: Sequence[TargetSequence], chosen: set[TargetSequence]) -> list[int]:
    return [place for place, sequence in enumerate(sequences) if sequence in chosen]
