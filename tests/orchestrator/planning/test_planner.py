"""The planner, against simulated services."""

import random
from dataclasses import dataclass, field

import pytest

from draftwire.generation import Chunk
from draftwire.info import DraftInfo, ModelInfo, TargetInfo
from draftwire.proposal import Budget, Proposal
from draftwire.tree import TokenTree
from draftwire.verdict import Verdict
from orchestrator.options import RoundOptions
from orchestrator.planning.pass_costs import PassCosts
from orchestrator.planning.plan import Situation
from orchestrator.planning.planner import Planner
from orchestrator.round import Offer, Round

TARGET = TargetInfo(ModelInfo(), "", 256, True, ((1, 100.0), (16, 300.0)))
DRAFTER = DraftInfo("draft_model", ModelInfo(), drafts_ahead=True)
COST = PassCosts(TARGET.pass_costs)
STEP_MS = 5.0
HIT_RATE = 0.55


@dataclass
class World:
    """The target always says 0, and the drafter says so too with probability `agreement`."""

    agreement: float = 0.8
    claimed: float | None = None
    link_ms: float = 1.0
    prompt_ms: float = 0.0  # before the first proposal
    streams: int = 1
    shared_cores: bool = True
    rng: random.Random = field(default_factory=lambda: random.Random(0))
    rounds: list = field(default_factory=list)

    def draft(self, budget):
        confidence, depth = self.claimed or self.agreement, 0
        while depth < budget.max_depth and confidence ** (depth + 1) >= budget.min_confidence(depth):
            depth += 1
        tree = TokenTree.chain([int(self.rng.random() > self.agreement) for _ in range(depth)])
        steps = max(depth, 1)
        compute_ms, self.prompt_ms = STEP_MS * steps + self.prompt_ms, 0.0
        return Offer(Proposal(tree, (confidence,) * depth, steps), compute_ms + self.link_ms, compute_ms)

    def run(self, plan, rounds):
        """Tokens in the time of a plain round."""
        now, owed, ahead = 0.0, None, None
        for _ in range(rounds):
            asking = plan.wants_drafter(self.streams, connected=True) and not owed and self.rounds
            budget = plan.budget(Situation(DRAFTER, self.link_ms, 999, self.streams)) if asking else Budget()
            offer, wait_ms, stolen_ms = self.draft(budget) if budget else None, 0.0, 0.0
            if offer and ahead and self.rng.random() < HIT_RATE:
                offer = Offer(offer.proposal, prepared=True)
            elif offer and (wait_ms := min(offer.latency_ms, 1e3 * plan.timeout)) < offer.latency_ms:
                offer, owed, stolen_ms = None, (now + offer.latency_ms, offer), offer.compute_ms
            proposal = plan.prune(offer.proposal) if offer else Proposal()
            if ahead := plan.ahead(proposal) if offer else None:
                stolen_ms = 0.7 * ahead.within_ms
            rows, path = self.streams * (1 + len(proposal.tree)), proposal.tree.follow([0] * 99)
            verify_ms = COST(rows) * self.rng.uniform(0.9, 1.1) + stolen_ms * self.shared_cores
            now, late = now + wait_ms + verify_ms, None
            if owed and owed[0] <= now:
                late, owed = owed[1], None
            verdict = Verdict(tuple(path), (0,) * (len(path) + 1), compute_ms=verify_ms, pass_rows=rows)
            chunk = Chunk(0, "", ())
            self.rounds.append(Round("", 0, budget, offer, proposal, ahead, verdict, chunk, late, wait_ms, verify_ms))
            plan.observe(self.rounds[-1])
        return sum(len(round.verdict.tokens) for round in self.rounds) * COST(self.streams) / now


def new_plan(**flags):
    return Planner(RoundOptions(**flags)).plan(TARGET)


@pytest.fixture
def plan():
    return new_plan()


@pytest.mark.parametrize(
    "trouble",
    [
        {"agreement": 0.01},
        {"agreement": 0.01, "claimed": 1.0},
        {"agreement": 0.5, "link_ms": 300},
        {"link_ms": 1000},
        {"streams": 8},
        {"streams": 32},
    ],
)
def test_it_backs_off_to_plain_and_comes_back(plan, trouble):
    assert World().run(plan, 200) > 2
    assert World(**trouble).run(plan, 1000) > 0.96
    assert World().run(plan, 400) > 1.9


def test_a_drafter_that_is_too_far_is_probed_and_never_waited_for(plan):
    world = World(link_ms=600)
    world.run(plan, 300)
    assert any(round.late for round in world.rounds) and not any(round.draft_ms for round in world.rounds)


def test_a_far_drafter_is_used_once_probes_show_that_it_is_good_enough(plan):
    assert World(agreement=0.98, link_ms=200).run(plan, 200) > 1.5


def test_a_fast_spell_alone_does_not_rule_out_drafting_under_load(plan):
    assert World(agreement=0.99).run(plan, 200) > 3.5
    assert World(agreement=0.99, streams=4).run(plan, 200) > 1.2


def test_the_drafter_is_left_alone_when_the_streams_fill_the_pass(plan):
    assert plan.wants_drafter(2, connected=False) and not plan.wants_drafter(32, connected=True)


def test_probes_cost_no_more_with_more_streams():
    def probes(streams):
        world = World(agreement=0.01, streams=streams)
        world.run(new_plan(), 2000)
        return streams * sum(bool(round.late) for round in world.rounds)

    assert 0 < probes(4) < 1.5 * probes(1)


def test_under_load_a_drafter_that_does_not_pay_is_given_no_more_prompts():
    planner = Planner(RoundOptions())
    World(agreement=0.01, streams=4).run(planner.plan(TARGET), 200)
    assert not planner.plan(TARGET).wants_drafter(4, connected=False)
    assert planner.plan(TARGET).wants_drafter(1, connected=False)


def test_a_drafter_that_is_slow_with_prompts_is_waited_for_in_only_one_request():
    def first_wait(prompt_ms):
        world = World(prompt_ms=prompt_ms)
        world.run(planner.plan(TARGET), 40)
        return world.rounds[1].draft_ms

    planner = Planner(RoundOptions())
    assert [first_wait(ms) > 0 for ms in (900, 900, 900, 0, 0)] == [True, False, False, False, True]


def test_drafting_ahead_hides_a_link_and_turns_itself_off_on_shared_cores():
    def gain(**conditions):
        return World(**conditions).run(new_plan(), 2000) / World(**conditions).run(new_plan(draft_ahead=False), 2000)

    assert gain(link_ms=40, shared_cores=False) > 1.15
    assert gain(shared_cores=True) > 0.97


def test_drafting_ahead_comes_back_when_the_cores_are_free(plan):
    shared, separate = World(link_ms=40), World(link_ms=40, shared_cores=False)
    shared.run(plan, 500), separate.run(plan, 500)
    assert sum(bool(round.ahead) for round in shared.rounds) < 50
    assert sum(bool(round.ahead) for round in separate.rounds) > 350


def test_a_checkpoints_suggested_depth_is_where_it_starts(plan):
    situation = Situation(DraftInfo("eagle3", ModelInfo(), suggested_depth=3), 1.0, 999, 1)
    assert plan.budget(situation).max_depth == 3
    World().run(plan, 2)
    assert plan.budget(situation).max_depth > 3


def test_pass_costs_recover_from_a_bad_first_measurement():
    costs, rng = PassCosts(((1, 100.0), (16, 700.0))), random.Random(0)
    for _ in range(600):
        costs.observe(rows := rng.randint(1, 10), COST(rows))
    assert [costs(rows) for rows in (1, 6, 12)] == pytest.approx([COST(rows) for rows in (1, 6, 12)], rel=0.05)
