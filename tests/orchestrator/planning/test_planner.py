"""What the planner decides, given passes and proposals whose times are stated and not measured."""

import numpy as np
import pytest

from benchmarks.simulated.devices import TARGETS
from draftwire.info import ModelInfo, TargetInfo
from draftwire.packed_trees import PackedTrees
from draftwire.proposal import Proposals
from draftwire.tree import ROOT, TokenTree
from draftwire.verification import PassResult, PassTiming
from orchestrator.options import RoundOptions
from orchestrator.planning.overlap import Mode
from orchestrator.planning.pass_costs import RowCosts
from orchestrator.planning.planner import Planner

FLAT = ((1, 10.0), (256, 10.0))
CPU = ((1, 100.0), (4, 110.0), (16, 350.0))


def planner_for(costs, sequences=1, options=RoundOptions(), max_nodes=256, **traits):  # noqa: B008
    planner = Planner(TargetInfo(ModelInfo(), "", max_nodes, True, costs, **traits), options)
    planner.set_load(sequences)
    return planner


def chains(*chances):
    trees = PackedTrees.of([TokenTree.chain(range(len(each))) for each in chances])
    return trees.with_chances(np.array([chance for each in chances for chance in each]))


def report(planner, trees, accepted, idle_ms, pass_ms=10.0):
    """One pass, in which each tree had that many nodes accepted."""
    count = len(trees)
    nodes = [[*range(accepted), ROOT]] * count
    timing = PassTiming(count, trees.nodes, 0, idle_ms, pass_ms)
    planner.observe(PassResult(Proposals(list(range(count)), [1] * count, trees), nodes, nodes, timing=timing), True)


def run(planner, passes, accepted, idle_ms):
    """A lone sequence whose drafter offers a chain of three, in either mode that asks it."""
    for _ in range(passes):
        if planner.mode == Mode.PLAIN:
            report(planner, PackedTrees.empty(1), 0, 0.0)
        else:
            planner.observe_proposals(idle_ms, idle_ms)
            report(planner, chains([0.9, 0.8, 0.7]), accepted, idle_ms)


def test_rows_go_to_the_likeliest_nodes_of_any_sequence_until_one_is_not_worth_its_time():
    # Plain, two sequences get 0.02 tokens a millisecond. The rows after them cost 0.1, 0.1, 0.4, 0.4 and so on.
    planner = planner_for(((2, 100.0), (4, 110.0), (16, 350.0)), sequences=2)
    assert planner.cut(chains([0.8, 0.48, 0.24], [0.6, 0.3]), None).counts.tolist() == [2, 1]
    assert planner.cut(chains([0.9, 0.8, 0.7], [0.2]), None).counts.tolist() == [3, 0]


def test_the_cut_looks_past_rows_that_do_not_pay_by_themselves():
    neuron = planner_for(((1, 10.0), (6, 19.0)), max_nodes=5, fixed_shapes=True)
    assert neuron.cut(chains([0.7, 0.1]), None).nodes == 0
    assert neuron.cut(chains([0.7, 0.5, 0.1, 0.1, 0.1, 0.1]), None).nodes == 5


def test_ahead_of_a_pass_a_node_is_judged_by_its_chance_once_that_pass_has_ended_above_it():
    planner = planner_for(((1, 100.0), (8, 450.0)))  # a row must promise half a token
    tree = PackedTrees.of([TokenTree((1, 2, 3, 4, 5, 6), (-1, 0, 1, -1, 3, 2))])
    tree = tree.with_chances(np.array([0.7, 0.6, 0.2, 0.2, 0.18, 0.1]))
    # The pass verifies token 1, so it ends on 2 or on 4. After 4, 5 is nearly certain; after 2, 3 is not.
    assert planner.cut(tree, PackedTrees.of([TokenTree.chain([1])])).unpacked() == [TokenTree.chain([4, 5])]


def test_a_drafter_that_claims_too_much_is_believed_less():
    planner, offered = planner_for(CPU, options=RoundOptions(draft_ahead=False)), chains([0.9] * 8)
    before = planner.cut(offered, None).nodes, planner.budget().min_chance
    for _ in range(50):
        report(planner, chains([0.9] * 3), 0, 0.0, 110.0)
    assert planner.cut(offered, None).nodes <= 3 < before[0] and planner.budget().min_chance > before[1]


def test_nothing_is_tried_that_could_not_pay():
    full = planner_for(CPU, sequences=32)
    assert not full.could_draft and "32 streams leave no room" in full.estimate().resting
    assert not planner_for(((8, 48.0), (16, 82.0), (64, 320.0)), sequences=8).could_draft
    assert "verifies no proposals" in planner_for(FLAT, max_nodes=0).estimate().resting

    far = planner_for(FLAT)
    far.drafter_round_trip_ms = 200.0
    far.set_load(1)
    for _ in range(500):
        assert far.mode != Mode.WAIT
        far.observe_proposals(205.0, 5.0)
        assert far.wait_ms(far.mode) == 0
        report(far, PackedTrees.empty(1), 0, 0.5 * (far.mode == Mode.AHEAD))
    assert far.estimate().resting == "the drafter is 200 ms away"


@pytest.mark.parametrize(
    ("accepted", "idle_ms", "speedup", "resting"),
    [(2, 5.0, 2.0, ""), (0, 5.0, 1.0, "too few"), (1, 30.0, 1.0, "more time than the accepted tokens save")],
)
def test_the_outlook_gives_the_speed_up_or_the_reason_for_resting(accepted, idle_ms, speedup, resting):
    planner = planner_for(FLAT)
    assert planner.estimate().speedup is None
    run(planner, 600, accepted, idle_ms)
    estimate = planner.estimate()
    assert estimate.speedup == pytest.approx(speedup, 0.02)
    assert resting in estimate.resting and bool(resting) == bool(estimate.resting)


@pytest.mark.parametrize(("draft_ahead", "modes"), [(True, {Mode.AHEAD}), (False, {Mode.PLAIN, Mode.WAIT})])
def test_the_flag_rules_modes_out(draft_ahead, modes):
    planner, seen = planner_for(FLAT, options=RoundOptions(draft_ahead=draft_ahead)), set()
    for _ in range(500):
        seen.add(planner.mode)
        run(planner, 1, 2, 5.0)
    assert seen == modes


def test_a_drafter_that_is_never_right_is_not_also_tried_ahead():
    planner, seen = planner_for(FLAT), set()
    for _ in range(1000):
        seen.add(planner.mode)
        run(planner, 1, 0, 5.0)
    assert seen == {Mode.PLAIN, Mode.WAIT}


@pytest.mark.parametrize("name", ["gpu", "experts"])
def test_pass_costs_learn_a_curve_that_the_first_measurement_missed(name):
    truth = TARGETS[name].pass_ms
    costs, random = RowCosts(((1, truth([1])), (16, 7 * truth([1])))), np.random.default_rng(0)
    sizes = [1, 2, 4, 8, 16, 32, 64, 128]
    for rows in random.choice(sizes, 3000).tolist():
        costs.observe(1, rows - 1, truth([rows]) * random.uniform(0.95, 1.05))
    assert [costs.ms(1, rows - 1) for rows in sizes] == pytest.approx([truth([rows]) for rows in sizes], 0.1)
    assert costs.curve(1, np.array(sizes) - 1.0).tolist() == pytest.approx([costs.ms(1, rows - 1) for rows in sizes])
