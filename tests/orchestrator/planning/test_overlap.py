"""The choice among the modes, over passes whose speeds are stated."""

import random
from collections import Counter

import pytest

from orchestrator.planning.overlap import Mode, ModeChooser


def run(chooser, passes, wait, ahead, seed=0):
    """Gives the speed-up over all those passes, and how many each mode had. Drafted passes vary as text does."""
    luck, speedups = random.Random(seed), {Mode.PLAIN: 1.0, Mode.WAIT: wait, Mode.AHEAD: ahead}
    plain_ms, taken_ms, modes = 0.0, 0.0, Counter()
    for _ in range(passes):
        chooser.choose(list(Mode))
        mode, chooser.has_proposals = chooser.mode, True
        worth = 10.0 if mode == Mode.PLAIN else 20.0 * luck.uniform(0.5, 1.5)
        taken = 10.0 if mode == Mode.PLAIN else 20.0 / speedups[mode]
        chooser.observe(worth, taken)
        plain_ms, taken_ms, modes[mode] = plain_ms + worth, taken_ms + taken, modes[mode] + 1
    return plain_ms / taken_ms, modes


@pytest.mark.parametrize("is_lone", [True, False])
@pytest.mark.parametrize(("wait", "ahead"), [(2.0, 1.2), (1.2, 1.8), (0.6, 0.8), (0.3, 1.5), (1.5, 1.45), (0.95, 0.9)])
def test_it_keeps_up_with_the_best_mode(wait, ahead, is_lone):
    chooser = ModeChooser(is_lone)
    run(chooser, 200, wait, ahead)
    assert run(chooser, 5000, wait, ahead)[0] > 0.975 * max(wait, ahead, 1.0)


def test_it_backs_off_to_plain_and_comes_back():
    chooser = ModeChooser(is_lone=True)
    run(chooser, 500, 2.0, 1.2)
    run(chooser, 500, 0.7, 0.7)
    assert run(chooser, 1000, 0.7, 0.7)[1][Mode.PLAIN] > 950
    run(chooser, 2000, 2.0, 1.2)
    assert run(chooser, 1000, 2.0, 1.2)[1][Mode.WAIT] > 950


def test_one_hard_request_does_not_cost_the_next_a_drafter_that_usually_pays():
    chooser = ModeChooser(is_lone=True)
    run(chooser, 300, 1.3, 0.8)
    run(chooser, 60, 0.85, 0.8)
    assert run(chooser, 60, 1.3, 0.8)[1][Mode.WAIT] > 45


def test_a_new_prompt_does_not_lose_a_trial():
    chooser = ModeChooser(is_lone=True)
    run(chooser, 3, 1.5, 0.8)
    for _ in range(10):
        chooser.observe(10.0, 20.0, has_new_prompts=True)
        chooser.choose(list(Mode))
    assert run(chooser, 30, 1.5, 0.8)[1] == {Mode.WAIT: 30}


def test_on_a_server_that_has_run_for_long_two_lost_trials_are_soon_made_good():
    chooser = ModeChooser(is_lone=True)
    run(chooser, 5000, 1.5, 0.8)
    while chooser.mode != Mode.PLAIN:
        run(chooser, 1, 0.5, 0.5)
    run(chooser, 60, 0.5, 0.5)
    assert run(chooser, 400, 1.5, 0.8)[1][Mode.WAIT] > 180


def test_a_mode_is_not_judged_while_the_drafter_is_still_on_the_prompts():
    chooser = ModeChooser(is_lone=True)
    for _ in range(100):
        chooser.choose(list(Mode))
        chooser.observe(10.0, 12.0)
    assert chooser.mode == Mode.WAIT and chooser.speedup(Mode.WAIT) == 0
