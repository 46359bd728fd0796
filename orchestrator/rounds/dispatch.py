"""Puts each choice in the loop of a target replica, and moves it to another when its own is lost."""

import logging
from collections.abc import AsyncGenerator, Sequence
from weakref import WeakKeyDictionary

from draftwire.errors import ConfigError, FatalRequestError, UnavailableError, error_for_status
from draftwire.info import TargetInfo
from draftwire.limits import SUSPECT_PASSES
from draftwire.proposal import Budget
from draftwire.rpc.calls import CANCELLED
from orchestrator.choice import Choice, Round
from orchestrator.options import RoundOptions
from orchestrator.planning.planner import Planner, SpeedupEstimate
from orchestrator.replicas.identities import ServedModel
from orchestrator.replicas.pool import Replica
from orchestrator.replicas.services import Services
from orchestrator.rounds.loop import Observer, RoundLoop
from orchestrator.rounds.sequence import FINISHED, RunningSequence

log = logging.getLogger(__name__)

_REPLICA_FAULTS = {"UNAVAILABLE", "CANCELLED", "UNKNOWN", "FAILED_PRECONDITION", "UNIMPLEMENTED", "OK"}
_MAX_ATTEMPTS = 8  # with no token between them
_FIXED_TIMEOUT = 10.0


class ModelReplacedError(UnavailableError):
    """The request's model is gone before its first token, so it can begin again on the one that replaced it."""


def check_shape(options: RoundOptions, target: TargetInfo) -> None:
    """Raise ConfigError if the target cannot verify the shape that the flags fix."""
    fixed = options.fixed_budget()
    if fixed is not None and target.fused_head:
        raise ConfigError(
            "the target has a fused head, whose chain is as long as the target's --max-speculative-tokens; "
            "drop --num-speculative-tokens and --speculative-token-tree"
        )
    if fixed and not target.max_tree_nodes:
        raise ConfigError(
            "every round is to have a proposal, but the target verifies none: "
            "its --max-speculative-tokens is 0, or its model's state cannot be rolled back"
        )
    if fixed and fixed.max_nodes > target.max_tree_nodes:
        raise ConfigError(
            f"every round is to have {fixed.max_nodes} proposed tokens, "
            f"but the target's --max-speculative-tokens is {target.max_tree_nodes}"
        )
    if fixed and fixed.max_children > 1 and not target.trees:
        raise ConfigError("--speculative-token-tree branches, but the target verifies only chains")


class Dispatcher:
    def __init__(self, services: Services, options: RoundOptions, observe: Observer) -> None:
        self._services = services
        self._options = options
        self._observe = observe
        self._fixed = options.fixed_budget()
        if self._fixed and options.draft_ahead:  # no round is waited for, so the shape is only the planner's bound
            self._fixed = None
        self._loops: dict[Replica[TargetInfo], RoundLoop] = {}
        self._planners = WeakKeyDictionary[Replica[TargetInfo], Planner]()

    def estimate(self, model: ServedModel) -> SpeedupEstimate:
        """As the planner of the model's busiest replica sees it."""
        if self._fixed is not None and not self._fixed:
            return SpeedupEstimate(1.0, "--num-speculative-tokens is 0")
        replicas = [each for each in self._services.targets_for(model) if each in self._planners]
        if self._fixed or model.target.fused_head or not replicas:
            return SpeedupEstimate()
        return self._planners[max(replicas, key=lambda replica: replica.load)].estimate()

    async def rounds(self, choice: Choice, model: ServedModel, leading: bool) -> AsyncGenerator[Sequence[Round]]:
        """The rounds for each of the choice's chunks, which the caller must commit before it asks for more.

        `leading` says that no other choice of the request starts before this one has a token.
        """
        attempts, suspect = 0, False
        while attempts < _MAX_ATTEMPTS:
            replica = await self._choose_target(choice, model, leading)
            sequence = RunningSequence(choice, model, self._fixed_budget(choice, model.target), suspect)
            loop = self._loop_of(replica)
            try:
                loop.add(sequence)
                while sequence.unread or not sequence.ending:
                    if not sequence.unread:
                        await sequence.news()
                    unread, sequence.unread = sequence.unread, []
                    if sequence.is_paced and unread:
                        yield unread
                    else:
                        for round in unread:
                            yield [round]
            finally:
                loop.remove(sequence, CANCELLED)
                if not loop.is_open and self._loops.get(replica) is loop:
                    del self._loops[replica]
            if sequence.ending is FINISHED:
                return
            has_died = self._give_up(replica, sequence)
            suspect = has_died or (suspect and not sequence.passes)
            attempts = 1 if sequence.passes else attempts + 1
        raise UnavailableError(f"the target was lost {_MAX_ATTEMPTS} times in one round")

    def _fixed_budget(self, choice: Choice, target: TargetInfo) -> Budget | None:
        if not self._services.drafters.names or target.fused_head:  # there is nobody to ask
            return Budget()
        if choice.options.speculative_tokens is None:
            return self._fixed
        return Budget.chain(min(choice.options.speculative_tokens, target.max_tree_nodes))

    async def _choose_target(self, choice: Choice, model: ServedModel, leading: bool) -> Replica[TargetInfo]:
        services = self._services

        def can_begin_again() -> bool:
            return leading and not choice.generated and bool(services.targets_named(model.name))

        await services.wait_for(lambda: services.targets_for(model) or can_begin_again(), services.options.target_grace)
        if not services.targets_for(model) and can_begin_again():
            raise ModelReplacedError("the model was replaced before the request could start")
        return services.choose_target(choice.opening(), model)

    def _loop_of(self, replica: Replica[TargetInfo]) -> RoundLoop:
        if replica not in self._loops or not self._loops[replica].is_open:
            assert replica.info
            planner = self._planners.get(replica)
            if not planner or planner.target.pass_costs != replica.info.pass_costs:  # it has started anew
                planner = self._planners[replica] = Planner(replica.info, self._options)
            timeout = _FIXED_TIMEOUT if self._options.draft_timeout is None else self._options.draft_timeout
            self._loops[replica] = RoundLoop(replica, self._services, planner, timeout, self._observe)
        return self._loops[replica]

    def _give_up(self, replica: Replica[TargetInfo], sequence: RunningSequence) -> bool:
        """Whether the target may have failed because of the sequence. If it refused the request, raise that."""
        ending, name = sequence.ending, sequence.choice.name
        assert ending
        # gRPC itself says INTERNAL, in many wordings, when a stream is reset or breaks under a write.
        broken = ending.status == "INTERNAL" and not ending.chosen
        if ending.status not in _REPLICA_FAULTS and not broken:
            raise error_for_status(ending.status, ending.details)
        log.warning("request %s lost target %s: %s", name, replica.address, ending.details)
        replica.suspect(ending.details or ending.status)
        self._services.targets.failovers[sequence.model.name] += 1
        was_alone = sequence.suspect and sequence.limit and sequence.passes < SUSPECT_PASSES
        if was_alone and ending.is_death:
            log.error("request %s is ended, since it has been on two targets as they failed", name)
            raise FatalRequestError(
                f"two targets failed while they ran this request, so it is not resumed again (last: {ending.details})"
            )
        return ending.is_death
