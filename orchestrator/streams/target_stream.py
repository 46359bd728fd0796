"""One choice's Verify stream, which moves to another replica when its own is lost."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import grpc

from draftwire.errors import UnavailableError, error_for_status
from draftwire.hidden_states import HiddenStateIndices, HiddenStates
from draftwire.info import TargetInfo
from draftwire.rpc.channels import OWN_STATUS
from draftwire.tree import TokenTree
from draftwire.v1 import target_pb2 as pb
from draftwire.verdict import Verdict
from draftwire.wire import common
from draftwire.wire import target as wire
from orchestrator.choice import Choice
from orchestrator.replicas.pool import Replica
from orchestrator.replicas.services import Services
from orchestrator.streams.farewell import let_finish

log = logging.getLogger(__name__)

_REPLICA_FAULTS = {"UNAVAILABLE", "CANCELLED", "UNKNOWN", "FAILED_PRECONDITION", "UNIMPLEMENTED", "OK"}
_MAX_ATTEMPTS = 8  # at one round: a request that kills each target that it meets must not go on for ever


class TargetStream:
    def __init__(self, services: Services, choice: Choice) -> None:
        self._services = services
        self._choice = choice
        self._replica: Replica[TargetInfo] | None = None
        self._call: Any = None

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
        for _ in range(_MAX_ATTEMPTS):
            requests = [pb.VerifyRequest(round=round)]
            if not self._replica:
                requests.insert(0, await self._connect())
            if verdict := await self._exchange(requests, on_states):
                return verdict
            assert self._replica
            status, details = (await self._call.code()).name, await self._call.details() or ""
            # gRPC itself says INTERNAL, in many wordings, when a stream is reset or breaks under a write.
            broken = status == "INTERNAL" and OWN_STATUS not in tuple(await self._call.trailing_metadata() or ())
            if status not in _REPLICA_FAULTS and not broken:
                raise error_for_status(status, details)
            log.warning(
                "request %s lost target %s, and will resume: %s", self._choice.name, self._replica.address, details
            )
            self._replica.suspect(details or status)
            self.close(finished=False)
        raise UnavailableError(f"the target was lost {_MAX_ATTEMPTS} times in one round")

    def close(self, finished: bool) -> None:
        if not self._replica:
            return
        if finished:
            let_finish(asyncio.create_task(_hang_up(self._call)))
        else:
            self._call.cancel()
        self._replica.streams -= 1
        self._replica = None

    async def _connect(self) -> pb.VerifyRequest:
        model = await self._services.require_target(self._services.options.target_grace)
        self._replica = self._services.choose_target(self._choice.tokens)
        self._replica.streams += 1
        self._call = self._replica.stub.Verify()
        opening = common.encode_opening(self._choice.opening())
        return pb.VerifyRequest(open=pb.VerifyOpen(opening=opening, output_fingerprint=model.target.output_fingerprint))

    async def _exchange(
        self, requests: list[pb.VerifyRequest], on_states: Callable[[HiddenStates], None]
    ) -> Verdict | None:
        """None when the stream has ended; its status says why."""
        with suppress(grpc.RpcError, asyncio.InvalidStateError):
            for request in requests:
                await self._call.write(request)
            while (response := await self._call.read()) is not grpc.aio.EOF:
                if response.HasField("result"):
                    return wire.decode_verdict(response.result)
                on_states(common.decode_states(response.hidden_states))
        return None


async def _hang_up(call: Any) -> None:
    """Better than cancelling, which proxies count as an error, and which leaks 96 bytes in a gRPC 1.86 server."""
    try:
        with suppress(grpc.RpcError, asyncio.InvalidStateError):
            await call.done_writing()
            await call.code()
    finally:
        call.cancel()
