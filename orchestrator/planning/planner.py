"""Gives each choice its plan."""

from draftwire.errors import ConfigError
from draftwire.info import TargetInfo
from draftwire.proposal import Budget
from orchestrator.options import RoundOptions
from orchestrator.planning.adaptive import AdaptivePlan
from orchestrator.planning.ahead import AheadPolicy
from orchestrator.planning.knowledge import Knowledge
from orchestrator.planning.outlook import Outlook
from orchestrator.planning.pass_costs import CompiledCosts, PassCosts
from orchestrator.planning.plan import FixedPlan, Plan

_FIXED_TIMEOUT = 10.0


class Planner:
    def __init__(self, options: RoundOptions) -> None:
        self._options = options
        self._fixed = options.fixed_budget()
        self._knowledge: dict[str, Knowledge] = {}  # by the target's identity
        self._latest: dict[str, AdaptivePlan] = {}

    def check(self, target: TargetInfo) -> None:
        if self._fixed and not target.max_tree_nodes:
            raise ConfigError(
                "every round is to have a proposal, but the target verifies none: "
                "its --max-speculative-tokens is 0, or its model's state cannot be rolled back"
            )
        if self._fixed and self._fixed.max_nodes > target.max_tree_nodes:
            raise ConfigError(
                f"every round is to have {self._fixed.max_nodes} proposed tokens, "
                f"but the target's --max-speculative-tokens is {target.max_tree_nodes}"
            )
        if self._fixed and self._fixed.max_children > 1 and not target.trees:
            raise ConfigError("--speculative-token-tree branches, but the target verifies only chains")

    def outlook(self, target: TargetInfo) -> Outlook:
        """Whether drafting rests is as of the latest request that the planner decided for."""
        if self._fixed is not None:
            return Outlook() if self._fixed else Outlook(1.0, "--num-speculative-tokens is 0")
        latest = self._latest.get(target.output_fingerprint)
        return latest.outlook() if latest else Outlook()

    def plan(self, target: TargetInfo, speculative_tokens: int | None = None) -> Plan:
        """`speculative_tokens` is the length of chain that the request asks for, if it does."""
        timeout, ahead = self._options.draft_timeout, self._options.draft_ahead
        fixed = self._fixed
        if speculative_tokens is not None:
            fixed = Budget.chain(min(speculative_tokens, target.max_tree_nodes))
        if fixed is not None:
            return FixedPlan(fixed, _FIXED_TIMEOUT if timeout is None else timeout, bool(ahead))
        identity = target.output_fingerprint
        if identity not in self._knowledge:
            policy = None if ahead is False else AheadPolicy(always=bool(ahead))
            costs = CompiledCosts if "fixed_shapes" in target.features else PassCosts
            self._knowledge[identity] = Knowledge(costs(target.pass_costs), policy)
        self._latest[identity] = AdaptivePlan(target, self._knowledge[identity], timeout)
        return self._latest[identity]
