"""One Propose call: what has been sent on it, and which replies still count."""

import logging
import time
from collections.abc import Callable
from dataclasses import replace

from draftwire.hidden_states import HiddenStates, Rows
from draftwire.info import DraftInfo, ModelInfo
from draftwire.limits import MAX_MESSAGE_BYTES, MAX_OUTCOMES
from draftwire.proposal import Ahead, Budget
from draftwire.rpc.calls import CANCELLED, Caller, Ending
from draftwire.rpc.channels import is_death
from draftwire.tree import Path
from draftwire.v1 import draft_pb2 as pb
from draftwire.wire import common
from draftwire.wire import draft as wire
from orchestrator.choice import Choice
from orchestrator.replicas.pool import Replica

log = logging.getLogger(__name__)

_HELD_ROWS = 8
_STATES_SECONDS = 2.0  # hidden states that the link has not taken by then would only keep the drafter behind


class DraftConnection:
    def __init__(
        self, replica: Replica[DraftInfo], choice: Choice, target: ModelInfo, on_news: Callable[[], None]
    ) -> None:
        """`on_news` is told when `reply` has come, and when the call has ended."""
        assert replica.info
        self.replica = replica
        self.info = replica.info
        self.reply: pb.ProposeResponse | None = None  # to the latest round with a budget
        self.ended = False
        self.lost = False  # the drafter died under it
        self.asked_at = self.replied_at = 0.0
        self.asked = 0  # that round's base
        self._ahead = 0  # the base of the latest round in which the drafter was to work ahead
        self._prepared: dict[Path, pb.ProposeResponse] = {}  # what it sent then, by the tokens assumed
        self._sent = len(choice.tokens)
        self._states_end = 0
        self._held: list[HiddenStates] = []  # consecutive
        self._choice = choice
        self._on_news = on_news
        caller = Caller(self._receive, self._ended, choice.options.metadata, _STATES_SECONDS)
        self._call = replica.open(replica.stub.Propose, pb.ProposeResponse, MAX_MESSAGE_BYTES, caller)
        replica.streams += 1
        opening = common.encode_opening(replace(choice.opening(), frame=None))  # a drafter follows no grammar
        opening.tokenizer_fingerprint = target.tokenizer_fingerprint
        self._call.send(pb.ProposeRequest(open=pb.ProposeOpen(opening=opening, vocab_size=target.vocab_size)))

    @property
    def overdue(self) -> bool:
        return self.asked > 0 and self.reply is None

    def ask(self, budget: Budget) -> None:
        """`reply` is set at once if the proposal has been sent ahead."""
        self.asked, self.asked_at, self.reply = len(self._choice.tokens), time.monotonic(), None
        self._look_in_prepared()
        if not self.reply:
            self._send_round(budget=wire.encode_budget(budget))

    def work_ahead(self, ahead: Ahead) -> None:
        self._ahead, self._prepared = len(self._choice.tokens), {}
        self._send_round(ahead=wire.encode_ahead(ahead))

    def send_states(self, states: HiddenStates) -> None:
        """A few rows wait for the next round's message, so that plain rounds do not each pay for one."""
        if self.info.hidden_state_indices.rows == Rows.LAST:
            self._held.clear()
        # A target that has taken over runs the prompt again, and the drafter has had those positions.
        if fresh := states.after(self._states_end):
            if self._held and self._held[-1].end < fresh.start:
                self._send_held()
            self._held.append(fresh)
            self._states_end = fresh.end
            if self._states_end - self._held[0].start >= _HELD_ROWS:
                self._send_held()

    def finish(self) -> None:
        """Tell the drafter how the sequence ended, which serves it in later ones, without waiting for it."""
        self._send_round()
        self._call.close()

    def cancel(self) -> None:
        self._call.cancel()

    def _send_round(self, budget: pb.Budget | None = None, ahead: pb.Ahead | None = None) -> None:
        self._send_held()
        tokens = self._choice.tokens
        round = pb.ProposeRound(committed=len(tokens), tokens=tokens[self._sent :], budget=budget, ahead=ahead)
        self._call.send(pb.ProposeRequest(round=round))
        self._sent = len(tokens)

    def _send_held(self) -> None:
        if self._held:
            states, self._held = HiddenStates.joined(self._held), []
            self._call.send(pb.ProposeRequest(hidden_states=common.encode_states(states)), len(states.data))

    def _look_in_prepared(self) -> None:
        if self._prepared and (reply := self._prepared.get(tuple(self._choice.tokens[self._ahead : self.asked]))):
            self._take(reply)

    def _take(self, reply: pb.ProposeResponse) -> None:
        if self.overdue:
            self.reply, self.replied_at = reply, time.monotonic()
            self._on_news()

    def _receive(self, reply: pb.ProposeResponse) -> None:
        if reply.committed == self.asked and not reply.assumed:
            self._take(reply)
        elif reply.committed == self._ahead > 0 and reply.assumed and len(self._prepared) < MAX_OUTCOMES:
            self._prepared[tuple(reply.assumed)] = reply
            self._look_in_prepared()

    def _ended(self, ending: Ending) -> None:
        self.ended = True
        self.replica.streams -= 1
        if ending.status != "OK" and ending is not CANCELLED:
            log.warning("request %s lost drafter %s: %s", self._choice.name, self.replica.address, ending.details)
        if ending.status == "UNAVAILABLE":
            self.lost = is_death(ending.status, ending.details)
            self.replica.suspect(ending.details or "it is unavailable")
        self._on_news()
