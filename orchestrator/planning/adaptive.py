"""The plan that aims at the most tokens a second.

A node is worth verifying when its chance of being accepted exceeds the tokens that the time for its row would yield
otherwise. The same rule, with the time of a draft step, tells the drafter when to stop. While drafting does not pay,
rounds go plain, and now and then a *probe* asks for a proposal without waiting for it, to see how it would have fared.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise

from draftwire.info import DraftInfo, ModelInfo, TargetInfo
from draftwire.proposal import Ahead, Budget, Proposal
from draftwire.tree import ROOT
from orchestrator.planning.ahead import AheadPolicy
from orchestrator.planning.allowance import Allowance
from orchestrator.planning.experience import Experience
from orchestrator.planning.pass_costs import PassCosts
from orchestrator.planning.plan import Situation
from orchestrator.round import Offer, Round

_MAX_NODES = 31
_MAX_CHILDREN = 4
_LEAST_CHANCE = 0.04  # even a row that costs nothing is not worth its bookkeeping below this
_HIGHEST_THRESHOLD = 0.9  # for the first node, so that a fast spell in the past cannot rule out all proposals
_FULL_PASS = 1.7  # when one node for each stream makes a round this much longer, no drafter is good enough
_LEAST_SHARED_SPEEDUP = 1.1  # nearer to 1, streams take turns at drafting, and each turn holds up all the others
_JITTER_MS = 20.0
_RPC_MS = 1.5  # of processor time, for a request and its reply
_PROBE_SHARE = 0.015
_OWN_WEIGHT, _SHARED_WEIGHT, _PROBE_WEIGHT = 0.12, 0.04, 0.3


@dataclass
class Knowledge:
    """What all the choices learn together."""

    costs: PassCosts
    ahead: AheadPolicy | None
    experience: Experience = field(default_factory=Experience)
    probes: Allowance = field(default_factory=lambda: Allowance(_PROBE_SHARE, most_rounds=0.25))
    late_starter: bool = False  # the drafter was not ready with the latest prompt when the target was
    overhead_ms: float = 1.0  # of a round, on the way to the target and back
    probe_ms: float = 0.0  # the drafter's time for the latest, which may have been the target's too


@dataclass
class _Probe:
    """A proposal that was not waited for, or not for long enough."""

    tokens: list[int] = field(default_factory=list)  # committed since it was asked for
    offer: Offer | None = None


class AdaptivePlan:
    def __init__(self, target: TargetInfo, shared: Knowledge, timeout: float | None) -> None:
        self.timeout = 0.0
        self._target = target
        self._shared = shared
        self._fixed_timeout = timeout
        self._own = replace(shared.experience)
        self._situation = Situation(DraftInfo("", ModelInfo()), 0.0, 0, 1)
        self._asked = Budget()
        self._probe: _Probe | None = None
        self._prefilled = False
        self._answered = False

    def wants_drafter(self, streams: int, connected: bool) -> bool:
        self._situation = replace(self._situation, streams=streams)
        if not self._target.max_tree_nodes or self._round_ms(1) >= _FULL_PASS * self._round_ms(0):
            return False
        # Under load, the drafter runs a prompt only for a stream that is about to ask it for something.
        return connected or streams == 1 or self._pays or (self._prefilled and bool(self._shared.probes))

    def budget(self, situation: Situation) -> Budget:
        self._situation = situation
        if self._pays:
            self.timeout = 0.0 if self._shared.late_starter and not self._asked else self._patience
        elif self._shared.probes and not (self._probe and self._probe.offer):
            self._shared.probes.settle(-self._shared.probe_ms)
            self.timeout = 0.0
        else:
            return Budget()
        self._asked = self._budget_at(max(self._speedup, 1.0) / self._round_ms(0))
        return self._asked

    def prune(self, offered: Proposal) -> Proposal:
        best, trust = offered.best_first(), self._experience.trust
        gain, most, count = 0.0, 0.0, 0
        for index, node in enumerate(best):
            chance = offered.path_confidences[node] * trust ** offered.tree.depths[node]
            if (gain := gain + chance - self._asked.min_confidence(index)) > most:
                most, count = gain, index + 1
        # Depth first, so that the likeliest path lies where the target's cache will keep it.
        return offered.subtree(offered.depth_first(best[:count]))

    def ahead(self, verifying: Proposal) -> Ahead | None:
        policy, situation = self._shared.ahead, self._situation
        if not policy or not situation.drafter.drafts_ahead:
            return None
        pass_ms = self._round_ms(len(verifying.tree))
        return policy.request(verifying.tree, self._asked, pass_ms, situation.round_trip_ms, self._experience.step_ms)

    def observe(self, round: Round) -> None:
        if not self._prefilled:  # a prompt's time says nothing about a round's
            self._prefilled = True
            return
        shared, verdict, streams = self._shared, round.verdict, self._situation.streams
        rows = verdict.pass_rows or 1 + len(round.proposal.tree)
        if shared.ahead:
            shared.ahead.observe(round, shared.costs(rows), streams)
        shared.costs.observe(rows, verdict.compute_ms, 1 / streams)
        overhead_ms = max(round.verify_ms - verdict.queue_ms - verdict.compute_ms, 0.0)
        shared.overhead_ms += _SHARED_WEIGHT * (min(overhead_ms, 2 * shared.overhead_ms + 1) - shared.overhead_ms)
        shared.probes.pass_round(self._round_ms(0), streams)
        if not self._answered and (round.budget or round.late):
            first = round.offer or round.late
            shared.late_starter = not first or first.latency_ms > 1e3 * self._patience
            self._answered = bool(first)
        if round.offer:
            self._probe = None
            # Under load, a pass waits for the stream whose proposal comes last.
            wait_ms = round.draft_ms + verdict.queue_ms
            self._learn(round.offer, round.proposal, verdict.tokens, wait_ms, _OWN_WEIGHT, _SHARED_WEIGHT)
        elif round.budget:
            self._probe = _Probe()
        if self._probe:
            self._follow(self._probe, round)

    @property
    def _experience(self) -> Experience:
        """Streams that share a pass also share the wait for their proposals, so they must decide alike."""
        return self._own if self._situation.streams == 1 else self._shared.experience

    @property
    def _speedup(self) -> float:
        return self._experience.speedup(self._situation.round_trip_ms / self._round_ms(0))

    @property
    def _pays(self) -> bool:
        return self._speedup >= (1.0 if self._situation.streams == 1 else _LEAST_SHARED_SPEEDUP)

    @property
    def _patience(self) -> float:
        plain_ms = self._round_ms(0)
        usual_ms = self._situation.round_trip_ms + max(self._experience.wait, 0.0) * plain_ms
        return (2 * (usual_ms + plain_ms) + _JITTER_MS) / 1e3 if self._fixed_timeout is None else self._fixed_timeout

    def _budget_at(self, tokens_per_ms: float) -> Budget:
        thresholds: list[float] = []
        for without, with_it in pairwise(map(self._round_ms, range(min(_MAX_NODES, self._target.max_tree_nodes) + 1))):
            threshold = (with_it - without) * tokens_per_ms
            if threshold >= 1 and thresholds:
                break
            thresholds.append(max(threshold if thresholds else min(threshold, _HIGHEST_THRESHOLD), _LEAST_CHANCE))
        step_ms, suggested = self._experience.step_ms, self._situation.drafter.suggested_depth
        depth = min(len(thresholds), self._situation.room, suggested if suggested and not step_ms else _MAX_NODES)
        # A drafter that has been claiming too much would go on for longer than `prune` would keep.
        while depth > 2 and self._experience.trust**depth < thresholds[depth - 1]:
            depth -= 1
        children = _MAX_CHILDREN if self._target.trees else 1
        return Budget(
            len(thresholds), depth, children, tuple(thresholds), (), step_ms * tokens_per_ms, suffix_matches=True
        )

    def _follow(self, probe: _Probe, round: Round) -> None:
        probe.tokens += round.verdict.tokens
        probe.offer = probe.offer or round.late
        if not (offer := probe.offer):
            return
        proposal = self.prune(offer.proposal)
        if (accepted := len(proposal.tree.follow(probe.tokens))) < len(probe.tokens):
            self._probe = None
            self._shared.probe_ms = min(offer.compute_ms, 4 * self._round_ms(0)) + _RPC_MS
            weight = _PROBE_WEIGHT if self.timeout == 0 else _OWN_WEIGHT
            self._learn(offer, proposal, probe.tokens[: accepted + 1], offer.latency_ms, weight, weight)

    def _learn(self, offer: Offer, verified: Proposal, tokens: Sequence[int], wait_ms: float, *weights: float) -> None:
        """`weights` are for the choice's own experience, and for the shared one."""
        plain_ms, offered = self._round_ms(0), offer.proposal
        wait = (wait_ms - self._situation.round_trip_ms) / plain_ms
        path = offered.tree.follow(tokens)
        tested = {ROOT, *path[: len(tokens) - 1]}
        nodes = zip(offered.tree.parents, offered.confidences, strict=True)
        promised = sum(confidence for parent, confidence in nodes if parent in tested)
        for experience, least in zip((self._own, self._shared.experience), weights, strict=True):
            weight = experience.next_weight(least)
            # One stall, as when the drafter was busy with a prompt, must not undo what is known.
            usual_wait = min(wait, 2 * abs(experience.wait) + 2)
            verify = self._round_ms(len(verified.tree)) / plain_ms
            experience.update(weight, tokens=len(tokens), verify=verify, wait=usual_wait)
            if promised:
                experience.update(weight, right=len(path), promised=promised)
            if offered.steps and not offer.prepared:
                step_ms = min(offer.compute_ms / offered.steps, 2 * experience.step_ms or plain_ms)
                experience.update(weight if experience.step_ms else 1.0, step_ms=step_ms)

    def _round_ms(self, nodes: int) -> float:
        """A round without its drafting, if every stream on the target has this many nodes."""
        return self._shared.costs(self._situation.streams * (1 + nodes)) + self._shared.overhead_ms
