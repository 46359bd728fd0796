"""Suffix matches in the trees of the drafters that have a model."""

import random
from dataclasses import replace

import pytest

from draftwire.proposal import Budget
from draftwire.sampling import SamplingParams
from tests.support.models import FIXTURES, TARGET
from tests.support.service_calls import Proposing, count_passes, opening

ALONE = Budget(16, 16, 2, min_chance=0.05)
MIXED = replace(ALONE, suffix_matches=True)
SPAN = random.Random(0).sample(range(256), 200)


def copy(drafter, budget, rounds):
    """Play a target that repeats its prompt, which a random model cannot foresee. Gives the tokens in each round."""
    with Proposing(drafter) as call:
        call.open(1, opening(SPAN))
        new, done, lengths = SPAN[:1], 1, []
        while done < len(SPAN) and len(lengths) < rounds:
            call.commit(1, new)
            new = SPAN[done : done + len(call.ask({1: budget})[1].follow(SPAN[done:])) + 1]
            done += len(new)
            lengths.append(len(new))
    return lengths


@pytest.mark.parametrize("model", [TARGET, FIXTURES / "speculators-eagle3-a", FIXTURES / "medusa-vllm"])
def test_a_copied_span_runs_long_with_a_model_that_cannot_copy(cluster, model):
    def drafter():
        return cluster.drafter(str(model), private=True, target_model=TARGET)

    assert max(copy(drafter(), ALONE, rounds=40)) <= 3
    assert max(copy(drafter(), MIXED, rounds=200)) > 10


def test_a_draft_model_checks_a_copied_span_in_one_step(cluster, monkeypatch):
    def propose(budget):
        with Proposing(cluster.drafter(private=True)) as call:
            call.open(1, opening([65] * 40, sampling=SamplingParams(temperature=0, logit_bias={65: 100})))
            call.ask({1: Budget()})  # so that the prompt has run
            passes.clear()
            return call.ask({1: budget})[1], len(passes)

    passes = count_passes(monkeypatch)
    (alone, steps_alone), (mixed, steps_mixed) = propose(ALONE), propose(MIXED)
    assert mixed == alone and len(mixed) == 16
    assert (steps_alone, steps_mixed) == (16, 1)
