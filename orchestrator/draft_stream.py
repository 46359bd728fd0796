"""One choice's Propose stream. Whatever the drafter does, the worst that comes of it is an empty proposal."""

import asyncio
import logging
import time
from contextlib import suppress
from typing import Any

import grpc

from draftwire.errors import InvalidRequestError, require
from draftwire.hidden_states import HiddenStateIndices, HiddenStates
from draftwire.info import DraftInfo, TargetInfo
from draftwire.outbox import Outbox
from draftwire.proposal import Budget, Proposal
from draftwire.v1 import draft_pb2 as pb
from draftwire.wire import common
from draftwire.wire import draft as wire
from orchestrator.choice import Choice
from orchestrator.replicas import Replica
from orchestrator.services import Services

log = logging.getLogger(__name__)

_RETRY_SECONDS = 1.0
_STUCK_SECONDS = 15.0  # a stream that has owed a proposal for this long is given up, though its drafter looks healthy
_FAREWELL_SECONDS = 5.0

_farewells: set[asyncio.Task[None]] = set()  # the loop holds only weak references to tasks


class _Connection:
    def __init__(self, replica: Replica[DraftInfo], choice: Choice, vocab_size: int) -> None:
        assert replica.info
        self.replica = replica
        self.info = replica.info
        self.reply: pb.ProposeResponse | None = None  # to the latest round with a budget
        self.replied = asyncio.Event()
        self.asked_at = 0.0
        self._asked = 0  # that round's base
        self._sent = len(choice.tokens)
        self._states_end = 0
        self._choice = choice
        self._outbox = Outbox[pb.ProposeRequest]()
        opening = common.encode_opening(choice.opening())
        self._outbox.put(pb.ProposeRequest(open=pb.ProposeOpen(opening=opening, vocab_size=vocab_size)))
        replica.streams += 1
        call = replica.stub.Propose(self._outbox)
        self.reader = asyncio.create_task(self._read(call))
        self.reader.add_done_callback(lambda _: self._ended(call))

    @property
    def overdue(self) -> bool:
        return self._asked > 0 and self.reply is None

    def send_round(self, budget: Budget) -> None:
        tokens = self._choice.tokens
        round = pb.ProposeRound(committed=len(tokens), tokens=tokens[self._sent :], budget=wire.encode_budget(budget))
        self._outbox.put(pb.ProposeRequest(round=round))
        self._sent = len(tokens)
        if budget:
            self._asked, self.asked_at, self.reply = len(tokens), time.monotonic(), None

    def send_states(self, states: HiddenStates) -> None:
        # A target that has taken over runs the prompt again, and the drafter has had those positions.
        if fresh := states.after(self._states_end):
            self._outbox.put(pb.ProposeRequest(hidden_states=common.encode_states(fresh)), len(fresh.data))
            self._states_end = fresh.end

    def finish(self) -> None:
        """Tell the drafter how the sequence ended, which serves it in later ones, without waiting for it."""
        self.send_round(Budget())
        self._outbox.close()
        timer = asyncio.get_running_loop().call_later(_FAREWELL_SECONDS, self.reader.cancel)
        _farewells.add(self.reader)
        self.reader.add_done_callback(_farewells.discard)
        self.reader.add_done_callback(lambda _: timer.cancel())

    async def _read(self, call: Any) -> None:
        try:
            async for reply in call:
                if reply is None:  # gRPC's word for bytes that are not a message
                    log.warning("request %s got nonsense from its drafter: it cannot be parsed", self._choice.name)
                    return
                if reply.committed == self._asked and not reply.assumed:
                    self.reply = reply
                    self.replied.set()
        except grpc.RpcError as error:
            log.warning("request %s lost drafter %s: %s", self._choice.name, self.replica.address, error.details())
            if error.code() == grpc.StatusCode.UNAVAILABLE:
                self.replica.suspect(error.details() or "it is unavailable")

    def _ended(self, call: Any) -> None:
        call.cancel()
        self._outbox.close()
        self.replica.streams -= 1
        self.replied.set()


class DraftStream:
    def __init__(self, services: Services, choice: Choice, target: TargetInfo, enabled: bool = True) -> None:
        self.compute_ms = 0.0  # of the latest proposal, as the drafter timed it
        self._services = services
        self._choice = choice
        self._target = target
        self._connection: _Connection | None = None
        self._retry_at = 0.0 if enabled else float("inf")
        self._patience = _STUCK_SECONDS
        self._failed = ""  # the address of the drafter that was last given up

    @property
    def info(self) -> DraftInfo | None:
        return self._connection.info if self._connection else None

    @property
    def indices(self) -> HiddenStateIndices:
        return self.info.hidden_state_indices if self.info else HiddenStateIndices()

    def ready(self) -> bool:
        """Connect if need be, and say whether a proposal can be asked for. One that is still owed rules that out."""
        if connection := self._connection:
            if connection.reader.done() or (connection.overdue and connection.replica.problem):
                self._drop()
            elif connection.overdue and time.monotonic() > connection.asked_at + self._patience:
                log.warning("request %s gave up waiting for drafter %s", self._choice.name, connection.replica.address)
                self._patience *= 2  # it may only be slow at a long prompt, which it must now begin again
                self._drop()
        if (
            not self._connection
            and time.monotonic() >= self._retry_at
            and (replica := self._services.choose_drafter(self._choice.tokens, self._failed))
        ):
            self._connection = _Connection(replica, self._choice, self._target.model.vocab_size)
        return self._connection is not None and not self._connection.overdue

    def forward(self, states: HiddenStates | None) -> None:
        if states and self._connection:
            self._connection.send_states(states)

    async def propose(self, budget: Budget, seconds: float) -> Proposal:
        self.compute_ms = 0.0
        if not (connection := self._connection) or not budget:
            return Proposal()
        connection.send_round(budget)
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while not connection.reader.done():
                    if connection.reply:
                        return self._accept(connection.reply, budget)
                    connection.replied.clear()
                    await connection.replied.wait()
        return Proposal()

    def close(self, finished: bool) -> None:
        if self._connection and finished and not self._connection.reader.done():
            self._connection.finish()
        else:
            self._drop()

    def _accept(self, reply: pb.ProposeResponse, budget: Budget) -> Proposal:
        proposal = wire.decode_proposal(reply)
        try:
            proposal.validate(self._target.model.vocab_size, self._target.max_tree_nodes)
            require(self._target.trees or proposal.tree.is_chain, "the target verifies only chains")
        except InvalidRequestError as error:
            log.warning("request %s got nonsense from its drafter: %s", self._choice.name, error)
            self._drop()
            return Proposal()
        self.compute_ms = reply.compute_ms if 0 <= reply.compute_ms < 1e6 else 0.0
        within = [node for node, depth in enumerate(proposal.tree.depths) if depth <= budget.max_depth]
        return proposal.subtree(within[: budget.max_nodes])

    def _drop(self) -> None:
        if self._connection:
            self._connection.reader.cancel()
            self._failed = self._connection.replica.address
            self._connection, self._retry_at = None, time.monotonic() + _RETRY_SECONDS
