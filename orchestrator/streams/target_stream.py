"""One choice's Verify stream, which moves to another replica when its own is lost."""

import logging
from collections.abc import Callable
from dataclasses import replace

from draftwire.errors import FatalRequestError, UnavailableError, error_for_status
from draftwire.hidden_states import HiddenStateIndices, HiddenStates
from draftwire.rpc.calls import Ending
from draftwire.rpc.channels import is_death
from draftwire.tree import TokenTree
from draftwire.v1 import target_pb2 as pb
from draftwire.verdict import Verdict
from draftwire.wire import common
from orchestrator.choice import Choice
from orchestrator.replicas.identities import ServedModel
from orchestrator.replicas.services import Services
from orchestrator.streams.target_connection import TargetConnection

log = logging.getLogger(__name__)

_REPLICA_FAULTS = {"UNAVAILABLE", "CANCELLED", "UNKNOWN", "FAILED_PRECONDITION", "UNIMPLEMENTED", "OK"}
_MAX_ATTEMPTS = 8  # at one round, on targets that cannot tell whose fault their death is


class ModelReplacedError(UnavailableError):
    """The request's model is gone before its first token, so it can begin again on the one that replaced it."""


class TargetStream:
    def __init__(self, services: Services, choice: Choice, model: ServedModel, *, leading: bool) -> None:
        """`leading` says that no other choice of the request starts before this one has a token."""
        self._services = services
        self._choice = choice
        self._model = model
        self._leading = leading
        self._connection: TargetConnection | None = None
        self._open_sequences = 0  # as of the latest result

    @property
    def neighbours(self) -> int:
        """The streams that share this one's passes, itself included."""
        if self._connection:
            replica = self._connection.replica
            # The replica's own count of other orchestrators' streams can be a second old.
            return max(replica.streams, self._open_sequences or replica.load)
        return 1 + min((replica.load for replica in self._services.targets_named(self._model.name)), default=0)

    @property
    def is_leading(self) -> bool:
        """The target is not waiting for this round."""
        return self._connection is not None and self._connection.is_leading

    @property
    def has_results(self) -> bool:
        """Some are already here, so a proposal for this round would come too late."""
        return self._connection is not None and bool(self._connection.verdicts)

    async def verify(
        self, tree: TokenTree, indices: HiddenStateIndices, on_states: Callable[[HiddenStates], None], lead: int = 0
    ) -> Verdict:
        """The next pass's result. The target may then go on by itself, until it is `lead` tokens ahead.

        Nothing is committed until this returns, so a round that is sent again cannot lose or repeat a token.
        """
        suspect = False
        for _ in range(_MAX_ATTEMPTS):
            connection = self._connection or await self._connect(suspect, on_states)
            verdict = await connection.exchange(len(self._choice.tokens), tree, indices, lead)
            if verdict:
                self._open_sequences = verdict.open_sequences
                return verdict
            ending = self._give_up(connection)
            died = is_death(ending.status, ending.details)
            if connection.is_alone and died:
                log.error("request %s is ended, since it has been on two targets as they failed", self._choice.name)
                raise FatalRequestError(
                    "two targets failed while they ran this request, so it is not resumed again "
                    f"(last: {ending.details})"
                )
            suspect = suspect or died
        raise UnavailableError(f"the target was lost {_MAX_ATTEMPTS} times in one round")

    def offer(self, base: int, tree: TokenTree) -> None:
        """Give a leading target a proposal that follows the first `base` tokens, unless it is of no more use."""
        if self._connection and tree.below(self._choice.tokens[base:]):
            self._connection.offer(base, tree)

    def close(self, finished: bool) -> None:
        if self._connection:
            self._connection.close(finished)
            self._connection = None

    async def _connect(self, suspect: bool, on_states: Callable[[HiddenStates], None]) -> TargetConnection:
        services, model, opening = self._services, self._model, self._choice.opening()

        def can_begin_again() -> bool:
            return self._leading and not self._choice.generated and bool(services.targets_named(model.name))

        await services.wait_for(lambda: services.targets_for(model) or can_begin_again(), services.options.target_grace)
        if not services.targets_for(model) and can_begin_again():
            raise ModelReplacedError("the model was replaced before the request could start")
        replica = services.choose_target(opening, model)
        assert replica.info
        first = pb.VerifyOpen(
            opening=common.encode_opening(replace(opening, prediction=())),
            output_fingerprint=model.target.output_fingerprint,
            suspect=suspect and replica.info.isolates_suspects,
            leads="lead" in replica.info.features,
        )
        self._connection = TargetConnection(replica, first, self._choice.options.metadata, on_states)
        return self._connection

    def _give_up(self, connection: TargetConnection) -> Ending:
        """How a lost stream ended. If it was the request that the target refused, raise that."""
        ending, replica = connection.ending, connection.replica
        assert ending
        # gRPC itself says INTERNAL, in many wordings, when a stream is reset or breaks under a write.
        broken = ending.status == "INTERNAL" and not ending.chosen
        if ending.status not in _REPLICA_FAULTS and not broken:
            raise error_for_status(ending.status, ending.details)
        log.warning("request %s lost target %s: %s", self._choice.name, replica.address, ending.details)
        replica.suspect(ending.details or ending.status)
        self._services.targets.failovers[self._model.name] += 1
        self.close(finished=False)
        return ending
