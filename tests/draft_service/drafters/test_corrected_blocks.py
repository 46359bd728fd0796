"""What DSpark, Domino and DFlash 2 tell the planner, and how they sample."""

import asyncio
from contextlib import closing

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from draft_service.options import DraftOptions
from draft_service.selection import load_drafter
from draftwire.engine.sampling.noise import gumbel
from draftwire.engine.state_packing import pack_states
from draftwire.process.reporting import Reporter
from draftwire.proposal import Budget
from draftwire.sampling import Opening, SamplingParams
from tests.support.cluster import with_flags
from tests.support.heads import target_states
from tests.support.models import FIXTURES, TARGET, VOCAB


def propose(name, budget, *samplings):
    """The fixture's expectations, and a proposal after its tokens for each way of sampling."""
    expected = load_file(FIXTURES / name / "expected.safetensors")
    *prompt, first = expected["tokens"].tolist()
    options = with_flags(DraftOptions(), model=str(FIXTURES / name), target_model=TARGET, threads=1)

    async def advance(drafter, sampling):
        states = torch.stack([target_states(prompt)[tap] for tap in drafter.info.hidden_state_indices.taps], 1)
        with closing(drafter.open(Opening(tuple(prompt), len(prompt), sampling, frozenset(), 99), VOCAB)) as drafting:
            return await drafting.advance([first], [pack_states(0, states, "float32")], budget)

    with closing(load_drafter(options, Reporter())) as drafter:
        return expected, [asyncio.run(advance(drafter, sampling)) for sampling in samplings]


@pytest.mark.parametrize("name", ["dspark-deepspec", "dspark-gated", "speculators-dspark"])
def test_dsparks_confidences_are_the_proposals_and_a_block_is_one_step(name):
    expected, (proposal,) = propose(name, Budget(3, 3, min_step_gain=9), SamplingParams(temperature=0))
    assert (list(proposal.tree.tokens), proposal.steps) == (expected["draft_tokens"].tolist(), 1)
    np.testing.assert_allclose(torch.tensor(proposal.confidences).logit(), expected["confidence_logits"], atol=1e-3)


@pytest.mark.parametrize(("name", "most"), [("dspark-rnn", 7), ("domino-specforge", 6), ("dflash2-zlab", 7)])
def test_sampling_adds_the_shared_noise_to_the_corrected_logits_and_ends_with_the_block(name, most):
    expected, proposals = propose(name, Budget.chain(9), *(SamplingParams(1.0, seed=seed) for seed in range(8)))
    logits = expected["draft_logits"][0].numpy()
    wanted = [int((logits + gumbel(seed, 16, np.arange(VOCAB))).argmax()) for seed in range(8)]
    assert [proposal.tree.tokens[0] for proposal in proposals] == wanted
    assert len(set(wanted)) > 1
    assert {len(proposal.tree) for proposal in proposals} == {most}
