"""Simulated services for the planner, on a clock of their own."""

import random
from collections.abc import Callable
from dataclasses import dataclass, field

from draftwire.generation import Chunk
from draftwire.info import DraftInfo, ModelInfo, TargetInfo
from draftwire.proposal import Budget, Proposal
from draftwire.tree import TokenTree
from draftwire.verdict import Verdict
from orchestrator.planning.plan import Plan, Situation
from orchestrator.round import Offer, Round

DRAFTER = DraftInfo("draft_model", ModelInfo(), drafts_ahead=True)
HIT_RATE = 0.55
OVERHEAD_MS = 0.5
NODE_MS = 0.1


def cpu_ms(rows):
    return (100**3 + (18.5 * sum(rows)) ** 3) ** (1 / 3)


def target_info(pass_ms=cpu_ms, max_nodes=None, features=("lead",)):
    sizes = (1, 1 + max_nodes) if max_nodes else (1, 2, 4, 8, 16) if pass_ms is cpu_ms else [2**n for n in range(9)]
    costs = tuple((rows, pass_ms([rows])) for rows in sizes)
    features = frozenset({*features, *["fixed_shapes"] * bool(max_nodes)})
    return TargetInfo(ModelInfo(), "", max_nodes or 256, True, costs, features=features)


@dataclass
class Stream:
    plan: Plan
    committed: int = 0
    lead: int = 0
    ahead: object = None
    owed: tuple | None = None  # when it comes, its base, and the offer
    late: tuple = (0, TokenTree())  # the base and tree that the target has been given


@dataclass
class World:
    """The target always says 0, and the drafter says so too with probability `agreement`."""

    agreement: float = 0.8
    claimed: float | None = None
    link_ms: float = 1.0
    prompt_ms: float = 0.0  # before the first proposal
    step_ms: float = 5.0
    pass_ms: Callable = cpu_ms
    shared_cores: bool = True
    leads: bool = True
    noise: float = 0.05  # of a pass's time
    overhead_ms: float = OVERHEAD_MS
    rng: random.Random = field(default_factory=lambda: random.Random(0))
    rounds: list = field(default_factory=list)
    now: float = 0.0

    def draft(self, budget):
        confidence, depth = self.claimed or self.agreement, 0
        while depth < budget.max_depth and confidence ** (depth + 1) >= budget.min_confidence(depth):
            if depth and 0.75 * confidence**depth - budget.min_confidence(depth) < budget.min_step_gain > 0:
                break
            depth += 1
        tree = TokenTree.chain([int(self.rng.random() > self.agreement) for _ in range(depth)])
        steps = max(depth, 1)
        compute_ms, self.prompt_ms = self.step_ms * steps + self.prompt_ms, 0.0
        return Offer(Proposal(tree, (confidence,) * depth, steps), compute_ms + self.link_ms, compute_ms)

    def run(self, plans, passes):
        """Each stream's tokens in the time of a plain pass."""
        streams = [Stream(plan) for plan in (plans if isinstance(plans, list) else [plans])]
        for _ in range(passes):
            self.run_pass(streams)
        tokens = sum(stream.committed for stream in streams) / len(streams)
        return tokens * self.pass_ms([1] * len(streams)) / self.now

    def run_pass(self, streams):
        asks = [self.ask(stream, len(streams)) for stream in streams]
        led = [bool(stream.lead) for stream in streams]
        longest_wait = max(wait_ms for _, _, wait_ms, _ in asks)
        trees = [self.tree(stream, offer) for stream, (_, offer, _, _) in zip(streams, asks, strict=True)]
        rows = [1 + len(tree) for tree in trees]
        stolen_ms = max(ms for *_, ms in asks) + 0.7 * max(
            each.ahead.within_ms if each.ahead else 0 for each in streams
        )
        compute_ms = (
            self.pass_ms(rows) * self.rng.uniform(1 - self.noise, 1 + self.noise) + stolen_ms * self.shared_cores
        )
        overhead_ms = 0 if all(led) else self.overhead_ms + NODE_MS * sum(map(len, trees))
        self.now += longest_wait + compute_ms + overhead_ms
        for stream, (budget, offer, wait_ms, _), tree, was_led in zip(streams, asks, trees, led, strict=True):
            late = None
            if stream.owed and stream.owed[0] + OVERHEAD_MS <= self.now:
                (_, base, late), stream.owed = stream.owed, None
                stream.late = base, stream.plan.prune(late.proposal).tree if stream.lead else TokenTree()
            path, queue_ms = tree.follow([0] * 99), longest_wait - wait_ms
            verdict = Verdict(tuple(path), (0,) * (len(path) + 1), (), None, 0, queue_ms, compute_ms, sum(rows))
            times = wait_ms, queue_ms + compute_ms + overhead_ms
            verified, chunk = Proposal(tree, (1.0,) * len(tree)), Chunk(0, "", ())
            self.rounds.append(
                Round("", 0, budget, offer, verified, stream.ahead, verdict, chunk, late, *times, was_led)
            )
            stream.committed += len(verdict.tokens)
            stream.plan.observe(self.rounds[-1])

    def ask(self, stream, streams):
        """The budget, the offer if it is in time, the wait, and the drafter's time that falls within the pass."""
        plan, budget = stream.plan, Budget()
        is_free = plan.wants_drafter(streams, connected=True) and not stream.owed
        if is_free and stream.committed and (not stream.lead or plan.lead(True)):
            budget = plan.budget(Situation(DRAFTER, self.link_ms, 999, streams))
        offer, wait_ms, stolen_ms = self.draft(budget) if budget else None, 0.0, 0.0
        if offer and stream.ahead and self.rng.random() < HIT_RATE:
            offer = Offer(offer.proposal, prepared=True)
        elif offer and (wait_ms := min(offer.latency_ms, 1e3 * plan.timeout)) < offer.latency_ms:
            stream.owed = self.now + offer.latency_ms, stream.committed, offer
            offer, stolen_ms = None, offer.compute_ms
        stream.next_lead = plan.lead(is_free and (offer is not None or not budget)) * self.leads
        return budget, offer, wait_ms, stolen_ms

    def tree(self, stream, offer):
        stream.lead, stream.ahead = stream.next_lead, None
        if offer:
            proposal = stream.plan.prune(offer.proposal)
            stream.ahead = stream.plan.ahead(proposal)
            return proposal.tree
        base, tree = stream.late
        return tree.subtree(tree.below([0] * (stream.committed - base)))


class Copying(World):
    """As with suffix drafting: some stretches of the text are copied, and in between there is nothing to propose."""

    def run(self, plans, passes):
        self.copied = []
        while len(self.copied) < 32 * passes:
            self.copied += [False] * self.rng.randint(1, 24) + [True] * self.rng.randint(2, 12)
        return super().run(plans, passes)

    def ask(self, stream, streams):
        self.position = stream.committed
        return super().ask(stream, streams)

    def draft(self, budget):
        guesses = self.copied[self.position : self.position + min(budget.max_depth, 4)] * self.copied[self.position - 1]
        tree = TokenTree.chain([int(not right) for right in guesses])
        return Offer(Proposal(tree, (0.8,) * len(tree)), self.step_ms + self.link_ms, self.step_ms)
