"""Suffix matches in the trees of the drafters that have a model."""

import asyncio
import random
from dataclasses import replace

import pytest
import torch

from draft_service.options import DraftOptions
from draft_service.selection import load_drafter
from draftwire.engine.state_packing import pack_states
from draftwire.process.reporting import Reporter
from draftwire.proposal import Budget
from draftwire.sampling import Opening, SamplingParams
from tests.support.cluster import with_flags
from tests.support.models import FIXTURES, TARGET, VOCAB

ALONE = Budget(16, 16, 2, (0.05,))
MIXED = replace(ALONE, suffix_matches=True)
SPAN = random.Random(0).sample(range(256), 200)


@pytest.fixture
def load():
    drafters = []

    def load(model):
        drafters.append(load_drafter(with_flags(DraftOptions(), model=str(model), target_model=TARGET), Reporter()))
        return drafters[-1]

    yield load
    for drafter in drafters:
        drafter.close()


async def copy(drafter, budget):
    """Play a target that repeats its prompt, which a random model cannot foresee. Gives the tokens in each round."""
    drafting = drafter.open(Opening(tuple(SPAN), len(SPAN), SamplingParams(temperature=0), frozenset(), 999), VOCAB)
    new, done, lengths, taps = SPAN[:1], 1, [], len(drafter.info.hidden_state_indices.taps)
    while done < len(SPAN):
        states = [pack_states(len(SPAN) + done - 2, torch.randn(1, taps, 32), "float32")] if taps else []
        path = (await drafting.advance(new, states, budget)).tree.follow(SPAN[done:])
        new = SPAN[done : done + len(path) + 1]
        done += len(new)
        lengths.append(len(new))
    drafting.close()
    return lengths


@pytest.mark.parametrize("model", [TARGET, FIXTURES / "speculators-eagle3-a", FIXTURES / "medusa-vllm"])
def test_a_copied_span_runs_long_with_a_model_that_cannot_copy(load, model):
    assert max(asyncio.run(copy(load(model), ALONE))) <= 3
    assert max(asyncio.run(copy(load(model), MIXED))) > 10


def test_a_draft_model_checks_a_copied_span_in_one_step(load):
    async def propose(budget):
        params = SamplingParams(temperature=0, logit_bias={65: 100})
        drafting = load(TARGET).open(Opening((65,) * 40, 40, params, frozenset(), 999), VOCAB)
        return await drafting.advance([65], (), budget)

    alone, mixed = asyncio.run(propose(ALONE)), asyncio.run(propose(MIXED))
    assert mixed.tree == alone.tree and len(mixed.tree) == 16
    assert (alone.steps, mixed.steps) == (16, 1)
