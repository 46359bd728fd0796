"""How much to propose in each round, and how much of that to verify.

A node is worth verifying when its chance of being accepted exceeds the tokens that the time for its row would yield
otherwise. The same rule, with the time of a draft step, tells the drafter when to stop.
"""

from dataclasses import dataclass, replace
from typing import Protocol

from draftwire.errors import ConfigError
from draftwire.info import DraftInfo, TargetInfo
from draftwire.proposal import Budget, Proposal
from orchestrator.pass_costs import PassCosts
from orchestrator.round import Round

_MAX_NODES = 31
_MAX_CHILDREN = 3
_LEAST_CHANCE = 0.04  # even a row that costs nothing is not worth its bookkeeping below this
_OVERHEAD_MS = 1.0  # of a round, outside the services
_FIXED_TIMEOUT = 10.0
_HOPELESS_BAR = 0.8
_PROBE_DEPTH = 2
_MAX_REST = 64  # rounds without a proposal, between two tries of a drafter that does not pay


class Plan(Protocol):
    """The decisions for one choice."""

    timeout: float  # seconds to wait for a proposal

    def budget(self, drafter: DraftInfo | None, room: int, streams: int) -> Budget:
        """`room` is the most tokens that could be accepted, and `streams` how many share the target's passes."""

    def prune(self, offered: Proposal) -> Proposal: ...

    def observe(self, round: Round) -> None: ...


class FixedPlan:
    def __init__(self, budget: Budget, timeout: float) -> None:
        self.timeout = timeout
        self._budget = budget

    def budget(self, drafter: DraftInfo | None, room: int, streams: int) -> Budget:
        return replace(self._budget, max_depth=min(self._budget.max_depth, room))

    def prune(self, offered: Proposal) -> Proposal:
        return offered

    def observe(self, round: Round) -> None:
        pass


@dataclass
class Experience:
    """Running means. A choice starts from those of all choices, and then follows its own."""

    speedup: float = 1.5  # tokens in the time of a plain round
    step_ms: float = 0.0  # of the drafter
    accepted: float = 1.0  # nodes in a round
    expected: float = 1.0  # what the drafter's confidences promised
    rest: int = 0  # rounds to go without a proposal
    next_rest: int = 2

    def update(self, weight: float, **observed: float) -> None:
        for name, value in observed.items():
            setattr(self, name, getattr(self, name) + weight * (value - getattr(self, name)))


class AdaptivePlan:
    def __init__(self, target: TargetInfo, cost: PassCosts, shared: Experience, timeout: float | None) -> None:
        self._target = target
        self._cost = cost
        self._shared = shared
        self._own = replace(shared)
        self._streams = 1
        self._asked = Budget()
        self.timeout = min(max(4 * self._cost(1) / 1e3, 0.5), 5.0) if timeout is None else timeout

    def budget(self, drafter: DraftInfo | None, room: int, streams: int) -> Budget:
        own, self._streams = self._own, streams
        if own.rest:
            own.rest -= 1
            self._shared.rest = min(self._shared.rest, own.rest)
            return Budget()
        tokens_per_ms = max(own.speedup, 1.0) / self._round_ms(0)
        trust = min(max(own.accepted / own.expected, 0.2), 1.25)  # in the drafter's confidences
        bars: list[float] = []
        for nodes in range(1, min(_MAX_NODES, self._target.max_tree_nodes) + 1):
            bar = (self._round_ms(nodes) - self._round_ms(nodes - 1)) * tokens_per_ms / trust
            if bar >= 1:
                break
            bars.append(max(bar, _LEAST_CHANCE))
        step_gain = own.step_ms * tokens_per_ms / trust
        # Few first guesses would clear such a bar, and every stream in the pass waits while one of them drafts.
        if not bars or bars[0] + step_gain > _HOPELESS_BAR:
            bars = []
            # No round will correct these while they rule out every proposal, so they fade.
            for experience in (own, self._shared):
                experience.update(0.2, speedup=1.0)
                experience.update(0.02, accepted=experience.expected, step_ms=0.9 * experience.step_ms)
        # A drafter that has been losing gets a short try, which shows as much as a long one and costs less.
        depth = min(len(bars), room, _PROBE_DEPTH if own.speedup < 1 else room)
        if drafter and drafter.suggested_depth and not self._shared.step_ms:  # nothing has been measured yet
            depth = min(depth, drafter.suggested_depth)
        children = _MAX_CHILDREN if self._target.trees else 1
        self._asked = Budget(len(bars), depth, children, tuple(bars), min_step_gain=step_gain)
        return self._asked

    def prune(self, offered: Proposal) -> Proposal:
        best = offered.best_first()
        gain, most, count = 0.0, 0.0, 0
        for index, node in enumerate(best):
            gain += offered.path_confidences[node] - self._asked.min_confidence(index)
            if gain > most:
                most, count = gain, index + 1
        # Depth first, so that the likeliest path lies where the target's cache will keep it.
        return offered.subtree(offered.depth_first(best[:count]))

    def observe(self, round: Round) -> None:
        if not round.budget:
            return
        if self._streams == 1:
            self._cost.observe(1 + len(round.proposal.tree), round.verdict.compute_ms)
        took_ms = round.draft_ms + self._round_ms(len(round.proposal.tree))
        steps = max(round.offered.tree.depths, default=1)
        for experience, weight in ((self._own, 0.15), (self._shared, 0.05)):
            # Weighted by time, so that this is a ratio of sums, and a long round counts for its length.
            share = min(weight * took_ms / self._round_ms(0) / 1.5, 0.8)
            experience.update(share, speedup=len(round.verdict.tokens) * self._round_ms(0) / took_ms)
            experience.update(weight if experience.step_ms else 1.0, step_ms=round.draft_compute_ms / steps)
            if round.proposal.tree:
                expected = sum(round.proposal.path_confidences)
                experience.update(weight / 2, accepted=len(round.verdict.accepted), expected=max(expected, 0.01))
        self._rest_if_losing(len(round.verdict.tokens) * self._round_ms(0) / took_ms)

    def _rest_if_losing(self, latest_speedup: float) -> None:
        """Go plain for twice as long after each try that fails, and come back with the first that does not."""
        own = self._own
        if own.speedup >= 1 or latest_speedup >= 0.98:
            own.next_rest = 2
        else:
            own.rest, own.next_rest = own.next_rest, min(2 * own.next_rest, _MAX_REST)
        self._shared.rest, self._shared.next_rest = own.rest, own.next_rest

    def _round_ms(self, nodes: int) -> float:
        """A round without its drafting, if every stream on the target has this many nodes."""
        return self._cost(self._streams * (1 + nodes)) + _OVERHEAD_MS


class Planner:
    def __init__(self, fixed: Budget | None, timeout: float | None) -> None:
        self.drafts = fixed is None or bool(fixed)
        self._fixed = fixed
        self._timeout = timeout
        self._experience = Experience()
        self._cost: PassCosts | None = None

    def check(self, target: TargetInfo) -> None:
        if self._fixed and self._fixed.max_nodes > target.max_tree_nodes:
            raise ConfigError(
                f"every round is to have {self._fixed.max_nodes} proposed tokens, "
                f"but the target's --max-speculative-tokens is {target.max_tree_nodes}"
            )
        if self._fixed and self._fixed.max_children > 1 and not target.trees:
            raise ConfigError("--speculative-token-tree branches, but the target verifies only chains")

    def plan(self, target: TargetInfo) -> Plan:
        if self._fixed is None:
            self._cost = self._cost or PassCosts(target.pass_costs)
            return AdaptivePlan(target, self._cost, self._experience, self._timeout)
        return FixedPlan(self._fixed, _FIXED_TIMEOUT if self._timeout is None else self._timeout)
