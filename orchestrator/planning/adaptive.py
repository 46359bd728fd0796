"""The plan that aims at the most tokens a second. docs/planner.md has its formula.

A round either *waits* for its proposal, or lets the target lead. While the target leads, a *probe* asks for a proposal
without waiting, and the target verifies what still fits of it. Probes follow one another for as long as they gain more
than they cost, and are rationed when they do not. Each proposal shows how both ways would have fared.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from draftwire.info import DraftInfo, ModelInfo, TargetInfo
from draftwire.proposal import NO_BUDGET, Ahead, Budget, Proposal
from draftwire.tree import ROOT
from orchestrator.planning.experience import Experience, judge
from orchestrator.planning.knowledge import CLEAR_SPEEDUP, Knowledge
from orchestrator.planning.outlook import Outlook
from orchestrator.planning.passes import Passes
from orchestrator.planning.plan import LEAD, Situation
from orchestrator.planning.tree_size import budget_for, worth_verifying
from orchestrator.round import Offer, Round

_FEW_TOKENS = 1.2  # in a round
_CHEAP_MISSES = 0.85  # of the plain speed
_JITTER_MS = 20.0
_RPC_MS = 1.5  # of processor time, for a request and its reply
_OWN_WEIGHT, _SHARED_WEIGHT, _PROBE_WEIGHT = 0.12, 0.04, 0.3
_USUAL_WEIGHT = 0.012  # of the shared experience when each request also has its own: it must outlast a hard one


@dataclass
class _Probe:
    """A proposal that was not waited for, or not for long enough."""

    deposit_ms: float = 0.0  # held against the allowance until its cost is known, so that streams join in by degrees
    tokens: list[int] = field(default_factory=list)  # committed since it was asked for
    offer: Offer | None = None


class AdaptivePlan:
    def __init__(self, target: TargetInfo, shared: Knowledge, timeout: float | None) -> None:
        self.timeout = 0.0
        self._target = target
        self._passes = Passes(target, shared, 1)
        self._all_loads = self._shared = shared
        self._fixed_timeout = timeout
        self._own = replace(shared.experience)
        self._situation = Situation(DraftInfo("", ModelInfo()), 0.0, 0, 1)
        self._streams = 1
        self._asked = NO_BUDGET
        self._pruned: tuple[Proposal, Proposal] | None = None  # the latest that was offered, and its part
        self._probe: _Probe | None = None
        self._unasked = 0  # rounds since the latest proposal
        self._prefilled = False
        self._answered = False
        self._reconsider()

    def wants_drafter(self, streams: int, connected: bool) -> bool:
        if streams != self._streams:
            self._passes = Passes(self._target, self._all_loads, streams)
            self._streams, self._shared = streams, self._passes.shared
            self._reconsider()
        if self._is_full:
            return False
        # Under load, the drafter runs a prompt only for a stream that is about to ask it for something.
        return connected or streams == 1 or self._waits or (self._prefilled and bool(self._shared.probes))

    def budget(self, situation: Situation) -> Budget:
        if situation.round_trip_ms != self._situation.round_trip_ms:
            self._situation = situation
            self._reconsider()
        self._situation, shared = situation, self._shared
        if self._will_wait:
            self.timeout = self._patience
        elif self._waits or (shared.probes and not (self._probe and self._probe.offer)):
            self._end_probe()
            self._probe, self.timeout = _Probe(shared.probe_ms / self._streams), 0.0
            shared.probes.settle(-self._probe.deposit_ms)
        else:
            return NO_BUDGET
        tokens_per_ms = max(self._wait_speedup, self._overlap_speedup, 1.0) / self._plain_ms
        chances = self._passes.least_chances(tokens_per_ms)
        self._asked = budget_for(chances, situation, self._experience, tokens_per_ms, self._target.trees)
        return self._asked

    def prune(self, offered: Proposal) -> Proposal:
        if not self._pruned or self._pruned[0] is not offered:
            self._pruned = offered, worth_verifying(offered, self._asked, self._experience.trust)
        return self._pruned[1]

    def ahead(self, verifying: Proposal) -> Ahead | None:
        policy, situation = self._shared.ahead, self._situation
        if not policy or not situation.drafter.drafts_ahead:
            return None
        pass_ms = self._passes.ms(len(verifying.tree)) + self._shared.overhead_ms
        return policy.request(verifying.tree, self._asked, pass_ms, situation.round_trip_ms, self._experience.step_ms)

    def lead(self, drafter_is_free: bool) -> int:
        return 0 if drafter_is_free and self._will_wait else LEAD

    def observe(self, round: Round) -> None:
        if not self._prefilled:  # a prompt's time says nothing about a round's
            self._prefilled = True
            return
        if round.offer:
            self._end_probe()
        elif round.budget and not self._probe:
            self._probe = _Probe()
        probe = self._probe
        self._unasked = 0 if round.offer else self._unasked + (not probe)
        is_news = self._passes.observe(round, self._plain_ms, bool(probe), bool(probe and not probe.offer))
        if is_news:
            self._all_loads.tally.add(round, self._plain_ms)
        if not self._answered and (round.budget or round.late):
            first = round.offer or round.late
            self._all_loads.late_starter = not first or first.latency_ms > 1e3 * self._patience
            self._answered = bool(first)
        if round.offer:
            self._observe_wait(round, round.offer)
        elif probe:
            self._follow(probe, round)
        if not self._probe and (is_news or probe or round.offer or self._waits or self._shared.waiting):
            self._reconsider()

    def outlook(self) -> Outlook:
        if not self._target.max_tree_nodes:
            return Outlook(1.0, "the target verifies no proposals")
        if self._is_full:
            return Outlook(1.0, f"{self._streams} streams leave no room in the target's passes")
        if self._shared.experience.rounds == Experience.rounds:
            return Outlook()
        if self._waits or self._overlap_speedup > 1:
            return Outlook(self._all_loads.tally.speedup)
        if self._shared.experience.tokens < _FEW_TOKENS:
            return Outlook(1.0, "too few of the drafter's tokens are accepted")
        if self._shared.experience.speedup(0.0) > 1:
            return Outlook(1.0, f"the drafter is {self._situation.round_trip_ms:.0f} ms away")
        return Outlook(1.0, "drafting and verifying take more time than the accepted tokens save")

    def _reconsider(self) -> None:
        """The decisions that rest on what is known, and not on the round."""
        shared, streams = self._shared, self._streams
        self._plain_ms, self._is_full = self._passes.plain_round_ms(), self._passes.is_full()
        own, usual = self._wait_speedup, shared.experience.speedup(self._round_trip)
        if streams == 1:
            # Matches come in bursts, so where misses cost little, a choice's own do not end its waiting.
            pays = own >= 1 or (own >= _CHEAP_MISSES and usual >= CLEAR_SPEEDUP)
        else:
            pays = shared.judge_waiting(usual, self._plain_ms)
        # The two ways are compared on all the choices' proposals, since one choice's are too few.
        outdone = bool(shared.probes) and self._overlap_speedup > usual
        self._waits = pays and not outdone

    @property
    def _will_wait(self) -> bool:
        return self._waits and bool(self._asked or not self._all_loads.late_starter)

    @property
    def _experience(self) -> Experience:
        """Streams that share a pass also share the wait for their proposals, so they must decide alike."""
        return self._own if self._streams == 1 else self._shared.experience

    @property
    def _weights(self) -> tuple[float, float]:
        """Of one round, in the choice's own experience and in the shared one."""
        return _OWN_WEIGHT, _USUAL_WEIGHT if self._streams == 1 else _SHARED_WEIGHT

    @property
    def _round_trip(self) -> float:
        return self._situation.round_trip_ms / self._plain_ms

    @property
    def _wait_speedup(self) -> float:
        return self._experience.speedup(self._round_trip)

    @property
    def _overlap_speedup(self) -> float:
        experience = self._shared.experience
        if not self._passes.leads:
            return 0.0
        return experience.overlap_tokens / experience.overlap_time / (1 + self._shared.slowdown)

    @property
    def _patience(self) -> float:
        if self._fixed_timeout is not None:
            return self._fixed_timeout
        usual_ms = self._situation.round_trip_ms + max(self._experience.wait, 0.0) * self._plain_ms
        return (2 * (usual_ms + self._plain_ms) + _JITTER_MS) / 1e3

    def _observe_wait(self, round: Round, offer: Offer) -> None:
        shared, verdict = self._shared, round.verdict
        # Under load, a pass waits for the stream whose proposal comes last.
        wait_ms = round.draft_ms + verdict.queue_ms
        self._learn(offer, round.proposal, verdict.tokens, wait_ms, *self._weights)
        if self._streams > 1 and not verdict.prefill_rows:
            otherwise_ms = shared.experience.tokens * self._plain_ms / max(self._overlap_speedup, 1.0)
            shared.waits.settle((otherwise_ms - round.draft_ms - round.verify_ms) / self._streams)

    def _follow(self, probe: _Probe, round: Round) -> None:
        probe.tokens += round.verdict.tokens
        probe.offer = offer = probe.offer or round.late
        if not offer:
            return
        proposal = self.prune(offer.proposal)
        if proposal.tree.below(probe.tokens):
            return
        self._end_probe()
        self._shared.probe_ms = min(offer.compute_ms, 4 * self._plain_ms) + _RPC_MS
        accepted = len(proposal.tree.follow(probe.tokens))
        # The token after a path that was followed to its end is not known yet, and is not in the tree.
        tokens = [*probe.tokens, ROOT][: accepted + 1]
        # A rare probe also stands for the rounds that went without one, and under load for the other streams.
        rounds, self._unasked = self._streams + self._unasked, 0
        own, shared = (min(rounds * weight, _PROBE_WEIGHT) for weight in self._weights)
        self._learn(offer, proposal, tokens, offer.latency_ms, own, shared)

    def _end_probe(self) -> None:
        if self._probe:
            self._shared.probes.settle(self._probe.deposit_ms)
            self._probe = None

    def _learn(
        self, offer: Offer, verified: Proposal, tokens: Sequence[int], wait_ms: float, own: float, shared: float
    ) -> None:
        """`own` and `shared` are the least weights for the two experiences."""
        plain_ms, offered, nodes = self._plain_ms, offer.proposal, len(verified.tree)
        seen = {"tokens": len(tokens), "nodes": nodes, **judge(offered, tokens)}
        # Under load it is the mean that fills a pass.
        verifying_ms = self._passes.ms(nodes if self._streams == 1 else self._shared.experience.nodes)
        seen["verify"] = (verifying_ms + self._shared.overhead_ms) / plain_ms
        if not offer.prepared:
            seen |= self._overlapped(offer.latency_ms, len(tokens), verifying_ms)
        wait = (wait_ms - self._situation.round_trip_ms) / plain_ms
        learners = [(self._shared.experience, shared / math.sqrt(self._streams))]
        learners += [(self._own, own)] * (self._streams == 1)
        for experience, least in learners:
            weight = experience.next_weight(least)
            # One stall, as when the drafter was busy with a prompt, must not undo what is known.
            experience.update(weight, wait=min(wait, 2 * abs(experience.wait) + 2), **seen)
            if offered.steps and not offer.prepared:
                step_ms = min(offer.compute_ms / offered.steps, 2 * experience.step_ms or plain_ms)
                experience.update(weight if experience.step_ms else 1.0, step_ms=step_ms)

    def _overlapped(self, latency_ms: float, tokens: int, verifying_ms: float) -> dict[str, float]:
        """The target runs plain passes until the proposal comes, and then one with its rest, if it is still right."""
        lag = min(math.ceil((latency_ms + self._shared.overhead_ms) / self._plain_ms), LEAD)
        plain = 1.0 if self._streams == 1 else verifying_ms / self._plain_ms  # the others' nodes are in every pass
        time = lag * plain + (verifying_ms / self._plain_ms if tokens > lag else 0.0)
        return {"overlap_tokens": max(tokens, lag), "overlap_time": time}
