"""One choice while it is on one target: its row in the loop's table."""

import asyncio
import itertools
import secrets
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from draftwire.hidden_states import NO_STATES, HiddenStates
from draftwire.logprobs import TokenLogprobs
from draftwire.proposal import Budget
from draftwire.rpc.calls import Ending
from orchestrator.choice import Choice, Round
from orchestrator.replicas.identities import ServedModel

if TYPE_CHECKING:
    from orchestrator.rounds.propose_stream import ProposeStream

FINISHED = Ending("OK", "the sequence is complete")

_ids = itertools.count(secrets.randbits(48))  # orchestrators share services


@dataclass(slots=True)
class DraftState:
    """Times are those of `time.monotonic`."""

    stream: "ProposeStream | None" = None
    told: int = 0  # how many of the tokens the drafter has
    asked: int = 0  # how many it had when it was last asked
    owed_since: float = 0.0  # 0 unless a proposal has been asked for and has not come
    answers: int = 0
    states: list[HiddenStates] = field(default_factory=list)  # that have yet to be sent
    relay: asyncio.Task[None] | None = None  # of the prompt's hidden states, until the drafter has them
    retry_at: float = 0.0
    failed: str = ""  # the address of the drafter that was last given up
    losses: int = 0  # drafters that have died under this sequence since its last proposal
    stalls: int = 0  # drafters that it has given up waiting for


class RunningSequence:
    """The loop adds rounds to it, and the choice's own task makes text of them."""

    def __init__(self, choice: Choice, model: ServedModel, fixed: Budget | None, suspect: bool) -> None:
        """`fixed` is the budget of its every round, unless the planner is to decide."""
        self.id = next(_ids)
        self.choice = choice
        self.model = model
        self.fixed = fixed
        self.is_planned = fixed is None
        self.suspect = suspect
        self.opening = choice.opening()
        self.tokens = list(self.opening.tokens)  # as far as the target has got, which the choice may not have yet
        self.limit = 0  # the target runs it while it has at most this many tokens
        self.passes = 0
        self.wanted_states = NO_STATES  # that the target has been told to send
        self.held_since = 0.0  # when it began to wait for a proposal of its fixed shape, if it does
        self.draft = DraftState()
        self.prompt_logprobs: list[TokenLogprobs] = []
        self.unread: list[Round] = []
        self.is_paced = False  # its rounds are to share chunks
        self.woken_at = 0.0
        self.ending: Ending | None = None
        self._news: asyncio.Future[None] | None = None

    @property
    def has_finished(self) -> bool:
        opening = self.opening
        return self.tokens[-1] in opening.stop_token_ids or len(self.tokens) >= opening.max_length

    def news(self) -> asyncio.Future[None]:
        """For the choice's task to await."""
        self._news = asyncio.get_running_loop().create_future()
        return self._news

    def wake(self) -> None:
        if self._news and not self._news.done():
            self._news.set_result(None)
