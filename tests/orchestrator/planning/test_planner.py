"""The planner, against simulated services."""

import random

import pytest

from benchmarks.simulated.devices import TARGETS
from draftwire.info import DraftInfo, ModelInfo
from orchestrator.options import RoundOptions
from orchestrator.planning.pass_costs import PassCosts
from orchestrator.planning.plan import Situation
from orchestrator.planning.planner import Planner
from tests.support.world import NODE_MS, Copying, World, cpu_ms, target_info

TARGET = target_info()


def new_plans(streams=1, target=TARGET, **flags):
    planner = Planner(RoundOptions(**flags))
    return [planner.plan(target) for _ in range(streams)]


@pytest.fixture
def plan():
    return new_plans()[0]


@pytest.mark.parametrize("leads", [True, False])
@pytest.mark.parametrize(
    ("streams", "trouble"),
    [
        (1, {"agreement": 0.01}),
        (1, {"agreement": 0.01, "claimed": 1.0}),
        (1, {"agreement": 0.5, "link_ms": 300}),
        (1, {"link_ms": 1000}),
        (8, {}),
        (32, {}),
    ],
)
def test_it_backs_off_to_plain_and_comes_back(streams, trouble, leads):
    plans = new_plans(streams, target_info(features=["lead"] * leads))
    assert World(leads=leads).run(plans[0], 200) > 2
    assert World(leads=leads, **trouble).run(plans, 1000 // streams + 100) > 0.96
    assert World(leads=leads).run(plans[0], 400) > 1.9


@pytest.mark.parametrize("streams", [1, 8, 32])
@pytest.mark.parametrize("agreement", [0.4, 0.75])
@pytest.mark.parametrize("name", TARGETS)
def test_on_any_curve_it_keeps_up_with_the_best_fixed_chain(name, agreement, streams):
    device = TARGETS[name]
    target = target_info(device.pass_ms, device.max_nodes)

    def speed(passes, **flags):
        world = World(agreement, link_ms=0.5, step_ms=1.5, pass_ms=device.pass_ms, shared_cores=False)
        return world.run(new_plans(streams, target, draft_ahead=False, **flags), passes)

    def fixed(chain):
        tokens = sum(agreement**depth for depth in range(chain + 1))
        ms = device.pass_ms([1 + chain] * streams) + (1 + (1.5 + NODE_MS * streams) * chain if chain else 0)
        return tokens * device.pass_ms([1] * streams) / ms

    assert speed(800 // streams + 250) > 0.95 * max(map(fixed, range(6)))


def test_on_an_uneven_machine_it_keeps_up_with_a_cheap_drafter_whose_luck_comes_in_bursts():
    def pass_ms(rows):
        return 27 + 1.2 * sum(rows)

    def speed(**flags):
        planner = Planner(RoundOptions(draft_ahead=False, **flags))
        conditions = {"link_ms": 1.7, "step_ms": 0.3, "pass_ms": pass_ms, "noise": 0.3, "overhead_ms": 2}
        worlds = [Copying(**conditions, rng=random.Random(seed)) for seed in range(60)]
        return sum(world.run(planner.plan(target_info(pass_ms)), 60) for world in worlds)

    assert speed() > 0.99 * speed(num_speculative_tokens=4)


def test_one_hard_request_does_not_cost_the_next_a_drafter_that_usually_pays():
    def pass_ms(rows):
        return 24 + 2 * sum(rows)

    def share_waited_for(seed):
        planner, rng = Planner(RoundOptions(draft_ahead=False)), random.Random(seed)
        for agreement, passes in ((0.55, 300), (0.2, 40), (0.55, 20)):
            world = World(agreement, link_ms=1.7, step_ms=2, pass_ms=pass_ms, overhead_ms=2, rng=rng)
            world.run(planner.plan(target_info(pass_ms)), passes)
        return sum(bool(round.draft_ms) for round in world.rounds[1:]) / (passes - 1)

    assert sum(map(share_waited_for, range(20))) / 20 > 0.9


def test_with_the_drafter_on_its_own_hardware_the_target_does_not_wait_for_it():
    gpu = TARGETS["gpu"].pass_ms
    world = World(link_ms=10, step_ms=1.5, pass_ms=gpu, shared_cores=False)
    assert world.run(new_plans(1, target_info(gpu), draft_ahead=False), 1000) > 1.15
    assert sum(bool(round.draft_ms) for round in world.rounds) < 300


def test_a_drafter_that_is_too_far_is_probed_and_never_waited_for(plan):
    world = World(link_ms=600)
    world.run(plan, 300)
    assert any(round.late for round in world.rounds) and not any(round.draft_ms for round in world.rounds)


def test_a_far_drafter_is_used_once_probes_show_that_it_is_good_enough(plan):
    assert World(agreement=0.98, link_ms=200).run(plan, 200) > 1.5


def test_a_fast_spell_alone_does_not_rule_out_drafting_under_load():
    plans = new_plans(4)
    assert World(agreement=0.99).run(plans[0], 200) > 3.5
    assert World(agreement=0.99).run(plans, 200) > 1.2


def test_the_drafter_is_left_alone_when_the_streams_fill_the_pass(plan):
    assert plan.wants_drafter(2, connected=False) and not plan.wants_drafter(32, connected=True)
    assert "32 streams leave no room" in plan.outlook().resting


def test_the_outlook_gives_the_speed_up_or_the_reason_for_resting():
    def outlook(**conditions):
        (plan,) = new_plans()
        return World(**conditions).run(plan, 400), plan.outlook()

    speed, good = outlook()
    assert good.speedup == pytest.approx(speed, rel=0.1) and not good.resting
    assert "too few" in outlook(agreement=0.01)[1].resting
    assert "2000 ms away" in outlook(link_ms=2000)[1].resting


def test_under_load_a_drafter_that_does_not_pay_is_given_no_more_prompts():
    planner = Planner(RoundOptions())
    World(agreement=0.01).run([planner.plan(TARGET) for _ in range(4)], 200)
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
        def speed(**flags):
            return sum(World(**conditions, rng=random.Random(seed)).run(new_plans(**flags), 1000) for seed in range(8))

        return speed() / speed(draft_ahead=False)

    assert gain(link_ms=40, shared_cores=False) > 1.1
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


@pytest.mark.parametrize("truth", [cpu_ms, TARGETS["experts"].pass_ms])
def test_pass_costs_learn_a_curve_that_the_first_measurement_missed(truth):
    costs, rng = PassCosts(((1, truth([1])), (16, 7 * truth([1])))), random.Random(0)
    for _ in range(1000):
        rows = rng.randint(1, 12)
        costs.observe(rows, truth([rows]))
    assert [costs(rows) for rows in (1, 3, 6, 12)] == pytest.approx([truth([rows]) for rows in (1, 3, 6, 12)], rel=0.06)
