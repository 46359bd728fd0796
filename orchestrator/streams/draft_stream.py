"""One choice's Propose stream. Whatever the drafter does, the worst that comes of it is no proposal."""

import asyncio
import logging
import time
from collections.abc import Callable

from draftwire.errors import InvalidRequestError, require
from draftwire.hidden_states import NO_STATES, HiddenStateIndices, HiddenStates
from draftwire.info import DraftInfo
from draftwire.proposal import NO_BUDGET, Ahead, Budget
from draftwire.wire import draft as wire
from orchestrator.choice import Choice
from orchestrator.replicas.identities import ServedModel
from orchestrator.replicas.services import Services
from orchestrator.round import Offer
from orchestrator.streams.draft_connection import DraftConnection

log = logging.getLogger(__name__)

_RETRY_SECONDS = 1.0
_MAX_LOSSES = 2  # after which the request may be what kills them, and goes on without a drafter
_STUCK_SECONDS = 15.0  # a stream that has owed a proposal for this long is given up, though its drafter looks healthy


class DraftStream:
    def __init__(self, services: Services, choice: Choice, model: ServedModel) -> None:
        self.on_late: Callable[[int, Offer], None] = lambda base, offer: None  # as soon as such a proposal comes
        self._services = services
        self._choice = choice
        self._model = model
        self._target = model.target
        self._connection: DraftConnection | None = None
        self._retry_at = 0.0
        self._owed = NO_BUDGET  # the budget whose proposal has not been handed on yet
        self._late: Offer | None = None
        self._waiter: asyncio.Future[None] | None = None
        self._patience = _STUCK_SECONDS
        self._failed = ""  # the address of the drafter that was last given up
        self._losses = 0  # drafters that have died under this stream since its last proposal

    @property
    def info(self) -> DraftInfo | None:
        return self._connection.info if self._connection else None

    @property
    def round_trip_ms(self) -> float:
        return self._connection.replica.round_trip_ms if self._connection else 0.0

    @property
    def indices(self) -> HiddenStateIndices:
        return self.info.hidden_state_indices if self.info else NO_STATES

    def ready(self) -> bool:
        """Connect if need be, and say whether a proposal can be asked for. One that is still owed rules that out."""
        if connection := self._connection:
            if connection.ended or (connection.overdue and connection.replica.problem):
                self._drop()
            elif connection.overdue and time.monotonic() > connection.asked_at + self._patience:
                log.warning("request %s gave up waiting for drafter %s", self._choice.name, connection.replica.address)
                self._patience *= 2  # it may only be slow at a long prompt, which it must now begin again
                self._drop()
        if (
            not self._connection
            and self._losses < _MAX_LOSSES
            and time.monotonic() >= self._retry_at
            and (replica := self._services.choose_drafter(self._choice, self._model, self._failed))
        ):
            self._connection = DraftConnection(replica, self._choice, self._target.model, self._hear)
        return self._connection is not None and not self._connection.overdue

    def forward(self, states: HiddenStates | None) -> None:
        if states and self._connection:
            self._connection.send_states(states)

    async def propose(self, budget: Budget, seconds: float) -> Offer | None:
        if not (connection := self._connection) or not budget:
            return None
        self._owed = NO_BUDGET  # so that one which was sent ahead is not taken for a late one
        connection.ask(budget)
        self._owed = budget
        if seconds > 0 and connection.overdue and not connection.ended:
            loop = asyncio.get_running_loop()
            self._waiter, timer = loop.create_future(), loop.call_later(seconds, self._stop_waiting)
            try:
                await self._waiter
            finally:
                self._waiter = None
                timer.cancel()
        return self._take_offer()

    def late(self) -> Offer | None:
        """The proposal that `propose` did not wait for, once, when it has come."""
        offer, self._late = self._late, None
        return offer

    def work_ahead(self, ahead: Ahead) -> None:
        if self._connection:
            self._connection.work_ahead(ahead)

    def close(self, finished: bool) -> None:
        if self._connection and finished and not self._connection.ended:
            self._connection.finish()
        else:
            self._drop()

    def _hear(self) -> None:
        """The connection has a reply, or has ended."""
        if self._waiter:
            self._stop_waiting()
        elif self._owed and self._connection:
            base = self._connection.asked
            self._late = self._take_offer()
            if self._late:
                self.on_late(base, self._late)

    def _stop_waiting(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)

    def _take_offer(self) -> Offer | None:
        if not (connection := self._connection) or not (reply := connection.reply):
            return None
        budget, self._owed, self._losses = self._owed, NO_BUDGET, 0
        try:
            proposal = wire.decode_proposal(reply)
            proposal.validate(self._target.model.vocab_size, self._target.max_tree_nodes)
            require(self._target.trees or proposal.tree.is_chain, "the target verifies only chains")
        except InvalidRequestError as error:
            log.warning("request %s got nonsense from its drafter: %s", self._choice.name, error)
            self._drop()
            return None
        latency_ms, prepared = 1e3 * (connection.replied_at - connection.asked_at), bool(reply.assumed)
        compute_ms = min(reply.compute_ms, latency_ms) if reply.compute_ms >= 0 and not prepared else 0.0
        within = [node for node, depth in enumerate(proposal.tree.depths) if depth <= budget.max_depth]
        if min(len(within), budget.max_nodes) < len(proposal.tree):
            proposal = proposal.subtree(within[: budget.max_nodes])
        return Offer(proposal, latency_ms, compute_ms, prepared)

    def _drop(self) -> None:
        if self._connection:
            self._connection.cancel()
            self._losses += self._connection.lost
            self._services.drafters.failovers[self._model.name] += self._connection.lost
            self._failed = self._connection.replica.address
            self._connection, self._retry_at = None, time.monotonic() + _RETRY_SECONDS
