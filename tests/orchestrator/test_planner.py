"""The planner, against simulated services."""

import random

import pytest

from draftwire.generation import Chunk
from draftwire.info import DraftInfo, ModelInfo, TargetInfo
from draftwire.proposal import Proposal
from draftwire.tree import TokenTree
from draftwire.verdict import Verdict
from orchestrator.pass_costs import PassCosts
from orchestrator.planner import Planner
from orchestrator.round import Round

TARGET = TargetInfo(ModelInfo(), "", 256, True, ((1, 100.0), (16, 300.0)))
COST = PassCosts(TARGET.pass_costs)


def simulate(plan, rounds, agreement, claimed=None, link_ms=1.0, streams=1):
    """Tokens in the time of a plain round."""
    rng, tokens, elapsed = random.Random(0), 0, 0.0
    for _ in range(rounds):
        budget = plan.budget(None, 999, streams)
        confidence, depth = claimed or agreement, 0
        while depth < budget.max_depth and confidence ** (depth + 1) >= budget.min_confidence(depth):
            depth += 1
        offered = Proposal(TokenTree.chain(range(depth)), (confidence,) * depth)
        proposal, accepted = plan.prune(offered), 0
        while accepted < len(proposal.tree) and rng.random() < agreement:
            accepted += 1
        verify_ms, compute_ms = COST(streams * (1 + len(proposal.tree))), 5.0 * max(depth, 1) * bool(budget)
        verdict = Verdict(tuple(range(accepted)), (0,) * (accepted + 1), compute_ms=verify_ms)
        draft_ms = compute_ms + link_ms * bool(budget)
        plan.observe(
            Round("", 0, budget, offered, proposal, verdict, Chunk(0, "", ()), draft_ms, compute_ms, verify_ms)
        )
        tokens, elapsed = tokens + accepted + 1, elapsed + draft_ms + verify_ms
    return tokens * COST(streams) / elapsed


@pytest.fixture
def plan():
    return Planner(None, None).plan(TARGET)


@pytest.mark.parametrize(
    "trouble",
    [
        {"agreement": 0.01},
        {"agreement": 0.01, "claimed": 1.0},
        {"agreement": 0.5, "link_ms": 300},
        {"agreement": 0.8, "streams": 32},
    ],
)
def test_it_backs_off_to_plain_and_comes_back(plan, trouble):
    assert simulate(plan, 200, 0.8) > 2
    assert simulate(plan, 2000, **trouble) > 0.94
    assert simulate(plan, 400, 0.8) > 1.9


def test_a_fast_spell_alone_does_not_rule_out_drafting_under_load(plan):
    assert simulate(plan, 200, 0.99) > 3.5
    assert simulate(plan, 200, 0.99, streams=4) > 1.2


def test_nothing_is_drafted_when_the_streams_alone_fill_the_pass(plan):
    simulate(plan, 50, 0.8)
    assert not any(plan.budget(None, 999, streams=8) for _ in range(100))


def test_a_checkpoints_suggested_depth_is_where_it_starts(plan):
    drafter = DraftInfo("eagle3", ModelInfo(), suggested_depth=3)
    assert plan.budget(drafter, 999, 1).max_depth == 3
    simulate(plan, 1, 0.8)
    assert plan.budget(drafter, 999, 1).max_depth > 3


def test_pass_costs_recover_from_a_bad_first_measurement():
    costs, rng = PassCosts(((1, 100.0), (16, 700.0))), random.Random(0)
    for _ in range(600):
        costs.observe(rows := rng.randint(1, 10), COST(rows))
    assert [costs(rows) for rows in (1, 6, 12)] == pytest.approx([COST(rows) for rows in (1, 6, 12)], rel=0.05)
