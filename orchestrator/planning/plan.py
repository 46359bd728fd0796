"""The decisions that the round loop needs, and the plan that always decides the same."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from draftwire.info import DraftInfo
from draftwire.proposal import Ahead, Budget, Proposal
from orchestrator.planning.ahead import LEAST_OUTCOMES
from orchestrator.round import Round

LEAD = 32  # tokens; it is extended halfway, so it covers a round trip of 16 passes


@dataclass(frozen=True)
class Situation:
    drafter: DraftInfo
    round_trip_ms: float  # to the drafter
    room: int  # the most tokens that could be accepted
    streams: int  # that share the target's passes, this one included


class Plan(Protocol):
    """The decisions for one choice, in the order in which a round takes them."""

    timeout: float  # seconds to wait for the latest budget's proposal

    def wants_drafter(self, streams: int, connected: bool) -> bool: ...

    def budget(self, situation: Situation) -> Budget: ...

    def prune(self, offered: Proposal) -> Proposal: ...

    def ahead(self, verifying: Proposal) -> Ahead | None: ...

    def observe(self, round: Round) -> None: ...


def lead_rule(plan: Plan) -> Callable[[bool], int]:
    """How far the target may run ahead after a round, given whether the drafter could be asked in the next.

    A plan says that with a method `lead`. Without one, the target waits for every round.
    """
    return getattr(plan, "lead", lambda drafter_is_free: 0)


class FixedPlan:
    def __init__(self, budget: Budget, timeout: float, drafts_ahead: bool) -> None:
        self.timeout = timeout
        self._budget = budget
        self._drafts_ahead = drafts_ahead
        self._drafter_is_able = False

    def wants_drafter(self, streams: int, connected: bool) -> bool:
        return bool(self._budget)

    def budget(self, situation: Situation) -> Budget:
        self._drafter_is_able = situation.drafter.drafts_ahead
        return self._budget.within(situation.room)

    def prune(self, offered: Proposal) -> Proposal:
        return offered

    def ahead(self, verifying: Proposal) -> Ahead | None:
        wanted = self._drafts_ahead and self._drafter_is_able
        return Ahead(verifying.tree, self._budget, LEAST_OUTCOMES) if wanted else None

    def lead(self, drafter_is_free: bool) -> int:
        return 0 if self._budget else LEAD

    def observe(self, round: Round) -> None:
        pass
