"""One choice's Verify stream, which moves to another replica when its own is lost."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

import grpc

from draftwire.errors import FatalRequestError, UnavailableError, error_for_status
from draftwire.hidden_states import HiddenStateIndices, HiddenStates
from draftwire.info import TargetInfo
from draftwire.rpc.channels import OWN_STATUS, is_death
from draftwire.tree import TokenTree
from draftwire.v1 import target_pb2 as pb
from draftwire.verdict import TokenLogprobs, Verdict
from draftwire.wire import common
from draftwire.wire import target as wire
from orchestrator.choice import Choice
from orchestrator.replicas.identities import ServedModel
from orchestrator.replicas.pool import Replica
from orchestrator.replicas.services import Services
from orchestrator.streams.farewell import let_finish

log = logging.getLogger(__name__)

_REPLICA_FAULTS = {"UNAVAILABLE", "CANCELLED", "UNKNOWN", "FAILED_PRECONDITION", "UNIMPLEMENTED", "OK"}
_MAX_ATTEMPTS = 8  # at one round, on targets that cannot tell whose fault their death is


class ModelReplacedError(UnavailableError):
    """The request's model is gone before its first token, so it can begin again on the one that replaced it."""


class TargetStream:
    def __init__(
        self, services: Services, choice: Choice, model: ServedModel | None = None, *, leading: bool = False
    ) -> None:
        """`leading` says that no other choice of the request starts before this one has a token."""
        self._services = services
        self._choice = choice
        self._model = model or services.model
        self._leading = leading
        self._replica: Replica[TargetInfo] | None = None
        self._call: Any = None
        self._admitted = False  # as a suspect, to a first round that no other sequence's overlaps

    @property
    def neighbours(self) -> int:
        """The streams that share this one's passes, itself included."""
        if self._replica:
            return self._replica.load
        return 1 + min((replica.load for replica in self._services.targets.usable()), default=0)

    async def verify(
        self, tree: TokenTree, indices: HiddenStateIndices, on_states: Callable[[HiddenStates], None]
    ) -> Verdict:
        """Nothing is committed until this returns, so a round that is sent again cannot lose or repeat a token."""
        round = pb.VerifyRound(
            committed=len(self._choice.tokens),
            tree=common.encode_tree(tree),
            hidden_state_indices=common.encode_indices(indices),
        )
        suspect = False
        for _ in range(_MAX_ATTEMPTS):
            opening = None if self._replica else await self._connect(suspect)
            verdict = await self._exchange(opening, round, on_states)
            admitted, self._admitted = self._admitted, False
            if verdict:
                return verdict
            status, details = await self._give_up_replica()
            died = is_death(status, details)
            if admitted and died:
                log.error("request %s is ended, since it has been on two targets as they failed", self._choice.name)
                raise FatalRequestError(
                    f"two targets failed while they ran this request, so it is not resumed again (last: {details})"
                )
            suspect = suspect or died
        raise UnavailableError(f"the target was lost {_MAX_ATTEMPTS} times in one round")

    def close(self, finished: bool) -> None:
        if not self._replica:
            return
        if finished:
            let_finish(asyncio.create_task(_hang_up(self._call)))
        else:
            self._call.cancel()
        self._replica.streams -= 1
        self._replica.calls.remove(self._call)
        self._replica = None

    async def _connect(self, suspect: bool) -> pb.VerifyOpen:
        services = self._services
        model = self._model = self._model or await services.require_target(services.options.target_grace)

        def can_begin_again() -> bool:
            return self._leading and not self._choice.generated and bool(services.targets.usable())

        await services.wait_for(lambda: services.targets_for(model) or can_begin_again(), services.options.target_grace)
        if not services.targets_for(model) and can_begin_again():
            raise ModelReplacedError("the model was replaced before the request could start")
        replica = self._replica = services.choose_target(self._choice.tokens, model)
        self._call = replica.stub.Verify(metadata=self._choice.options.metadata)
        replica.streams += 1
        replica.calls.add(self._call)
        return pb.VerifyOpen(
            opening=common.encode_opening(replace(self._choice.opening(), prediction=())),
            output_fingerprint=model.target.output_fingerprint,
            suspect=suspect and replica.info is not None and replica.info.isolates_suspects,
        )

    async def _exchange(
        self, opening: pb.VerifyOpen | None, round: pb.VerifyRound, on_states: Callable[[HiddenStates], None]
    ) -> Verdict | None:
        """None when the stream has ended; its status says why."""
        scores: list[TokenLogprobs] = []
        try:
            if opening is not None:
                await self._call.write(pb.VerifyRequest(open=opening))
                self._admitted = opening.suspect and await self._call.read() is not grpc.aio.EOF
            await self._call.write(pb.VerifyRequest(round=round))
            while (response := await self._call.read()) is not grpc.aio.EOF:
                if response.HasField("result"):
                    verdict = wire.decode_verdict(response.result)
                    return replace(verdict, prompt_logprobs=tuple(scores)) if scores else verdict
                if response.HasField("prompt_logprobs"):
                    scores += map(common.decode_logprobs, response.prompt_logprobs.entries)
                else:
                    on_states(common.decode_states(response.hidden_states))
        except (grpc.RpcError, asyncio.InvalidStateError):
            pass
        except asyncio.CancelledError:
            task = asyncio.current_task()
            if task and task.cancelling():  # otherwise only the call was, by the pool that found its replica silent
                raise
        return None

    async def _give_up_replica(self) -> tuple[str, str]:
        """The status and details of a lost stream. If it was the request that the target refused, raise that."""
        assert self._replica
        status, details = (await self._call.code()).name, await self._call.details() or ""
        # gRPC itself says INTERNAL, in many wordings, when a stream is reset or breaks under a write.
        broken = status == "INTERNAL" and OWN_STATUS not in tuple(await self._call.trailing_metadata() or ())
        if status not in _REPLICA_FAULTS and not broken:
            raise error_for_status(status, details)
        log.warning("request %s lost target %s: %s", self._choice.name, self._replica.address, details)
        self._replica.suspect(details or status)
        self._services.targets.failovers += 1
        self.close(finished=False)
        return status, details


async def _hang_up(call: Any) -> None:
    """Better than cancelling, which proxies count as an error, and which leaks 96 bytes in a gRPC 1.86 server."""
    try:
        with suppress(grpc.RpcError, asyncio.InvalidStateError):
            await call.done_writing()
            await call.code()
    finally:
        call.cancel()
