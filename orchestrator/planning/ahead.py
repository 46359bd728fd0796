"""Whether the drafter should work during verification, and for how long."""

from dataclasses import replace

from draftwire.proposal import Ahead, Budget
from draftwire.tree import TokenTree
from orchestrator.planning.allowance import Allowance
from orchestrator.round import Round

LEAST_OUTCOMES = 4
_MOST_OUTCOMES = 16
_STEPS_FOR_AN_OUTCOME = 1.5  # the drafter's time for one more tree in a batch, on a CPU
_STEPS_FOR_A_TREE = 8
_MARGIN = 0.95  # of the time that there is
_WORTH_HIDING = 0.05  # of a pass; no shorter wait is
_SERIAL_ROUNDS = 3  # first, which show what a wait and a pass take undisturbed
_LOSS_SHARE = 0.005
_MOST_STREAMS = 4


class AheadPolicy:
    """A hit saves the wait for a proposal. On shared cores it costs more than that, as a slower pass."""

    def __init__(self, always: bool) -> None:
        self._always = always
        self._allowance = Allowance(_LOSS_SHARE, most_rounds=3)
        self._wait_ms = 0.0  # for a proposal that was not prepared
        self._waits = 0

    def under_load(self, streams: int) -> "AheadPolicy | None":
        """Among many streams some always miss, and the pass waits for those."""
        return AheadPolicy(self._always) if self._always or streams <= _MOST_STREAMS else None

    def request(
        self, tree: TokenTree, budget: Budget, pass_ms: float, round_trip_ms: float, step_ms: float
    ) -> Ahead | None:
        promising = self._waits >= _SERIAL_ROUNDS and self._wait_ms > _WORTH_HIDING * pass_ms
        if not (self._always or (promising and self._allowance)):
            return None
        # Replies should be here when the pass ends. On a long link they cannot be, but they still shorten the wait.
        within_ms = _MARGIN * max(pass_ms - round_trip_ms, min(_STEPS_FOR_A_TREE * step_ms, pass_ms))
        affordable = int(within_ms / (_STEPS_FOR_AN_OUTCOME * step_ms)) if step_ms else _MOST_OUTCOMES
        outcomes = min(max(affordable, LEAST_OUTCOMES), _MOST_OUTCOMES)
        return Ahead(tree, replace(budget, min_step_gain=0.0), outcomes, within_ms)

    def observe(self, round: Round, expected_pass_ms: float, streams: int) -> None:
        if round.offer and round.offer.prepared:
            self._allowance.settle(self._wait_ms - round.draft_ms)
        elif round.offer:
            self._waits += 1
            self._wait_ms += max(1 / self._waits, 0.1) * (round.draft_ms - self._wait_ms)
        if round.ahead:
            slowed_ms = round.verdict.compute_ms - expected_pass_ms
            self._allowance.settle(-min(slowed_ms, expected_pass_ms))
        self._allowance.pass_round(expected_pass_ms, streams)
