"""What DSpark, Domino and DFlash 2 tell the planner, and how they sample."""

import numpy as np
import pytest
from safetensors.torch import load_file

from draftwire.engine.sampling.noise import gumbel
from draftwire.proposal import Budget
from draftwire.sampling import SamplingParams
from tests.support.models import FIXTURES, TARGET, VOCAB
from tests.support.service_calls import GREEDY_SAMPLING, Proposing, count_passes, opening


def propose(cluster, name, budget, *samplings):
    """The fixture's expectations, and a tree after its tokens for each way of sampling."""
    expected = load_file(FIXTURES / name / "expected.safetensors")
    *prompt, first = expected["tokens"].tolist()
    with Proposing(cluster.drafter(str(FIXTURES / name), private=True, target_model=TARGET)) as call:
        for sequence, sampling in enumerate(samplings):
            call.open(sequence, opening(prompt, sampling=sampling))
            call.commit(sequence, [first])
        trees = call.ask(dict.fromkeys(range(len(samplings)), budget))
    return expected, [trees[sequence] for sequence in range(len(samplings))]


@pytest.mark.parametrize("name", ["dspark-deepspec", "dspark-gated", "speculators-dspark"])
def test_dsparks_confidences_are_the_proposals_and_its_levels_take_no_pass(cluster, monkeypatch, name):
    passes = count_passes(monkeypatch)
    expected, (tree,) = propose(cluster, name, Budget.chain(3), GREEDY_SAMPLING)
    assert list(tree.tokens) == expected["draft_tokens"].tolist()
    assert len(passes) == 2  # the target's states, and the block
    np.testing.assert_allclose(tree.chances, expected["confidence_logits"].sigmoid().cumprod(0), rtol=1e-3)


@pytest.mark.parametrize(("name", "most"), [("dspark-rnn", 7), ("domino-specforge", 6), ("dflash2-zlab", 7)])
def test_sampling_adds_the_shared_noise_to_the_corrected_logits_and_ends_with_the_block(cluster, name, most):
    expected, trees = propose(cluster, name, Budget.chain(9), *(SamplingParams(1.0, seed=seed) for seed in range(8)))
    logits = expected["draft_logits"][0].numpy()
    wanted = [int((logits + gumbel(seed, 16, np.arange(VOCAB))).argmax()) for seed in range(8)]
    assert [tree.tokens[0] for tree in trees] == wanted
    assert len(set(wanted)) > 1
    assert {len(tree) for tree in trees} == {most}
