"""On a GPU, memory is set aside for one largest pass, and no step of a drafter may outgrow it."""

import pytest

from draftwire.engine.runners import sizing
from draftwire.engine.runners.paged import LargestPass
from draftwire.engine.scheduler import Scheduler
from draftwire.proposal import Budget
from tests.support.models import FIXTURES, TARGET
from tests.support.service_calls import Proposing, opening
from tests.support.trees import paths_of

LARGEST = LargestPass(prefill_rows=20, outputs=8)
WIDE = Budget.fixed([[0], [1], [2], [3], [0, 0], [1, 0], [2, 0], [3, 0], [3, 0, 0]])
COPIED = Budget(12, 12, min_chance=0.01, suffix_matches=True)


def propose(drafter, budget):
    with Proposing(drafter) as call:
        for sequence in range(5):
            call.open(sequence, opening([65 + sequence, 66, 67] * 3))
            call.commit(sequence, [65 + sequence])
        trees = call.ask(dict.fromkeys(range(5), budget))
    assert not call.errors
    return [set(paths_of(tree)) for tree in trees.values()]


@pytest.mark.parametrize(
    ("name", "budget"),
    [
        ("", WIDE),
        ("", COPIED),
        ("eagle3-original", WIDE),
        ("speculators-dflash", WIDE),
        ("speculators-peagle", WIDE),
    ],
)
def test_the_steps_keep_to_it_and_a_fixed_tree_stays_whole(cluster, monkeypatch, name, budget):
    model, steps, run = str(FIXTURES / name) if name else TARGET, [], Scheduler.run

    def counting(self, batch):
        steps.append((sum(each.rows for each in batch), sum(each.outputs for each in batch)))
        return run(self, batch)

    def fit():
        return all(rows <= LARGEST.rows and outputs <= LARGEST.outputs for rows, outputs in steps)

    monkeypatch.setattr(Scheduler, "run", counting)
    unbounded = propose(cluster.drafter(model, private=True, target_model=TARGET), budget)
    assert not fit()

    steps.clear()
    monkeypatch.setattr(sizing, "largest_pass", lambda *arguments, drafter: LARGEST)
    drafter = cluster.drafter(model, private=True, target_model=TARGET, max_num_batched_tokens=LARGEST.prefill_rows)
    bounded = propose(drafter, budget)
    assert fit() and all(bounded)
    assert bounded == unbounded or budget is COPIED
