"""LongRoPE has its short factors up to a position and its long ones past it, however a sequence gets there."""

import numpy as np
import pytest
import torch

from draftwire.engine.runner import Segment
from tests.support.families import LONGROPE
from tests.support.models import make_model, reference_model
from tests.support.runners import freeze_graphs, load, static_flags

BOUNDARY = 40  # more than two pages, so that the prefix cache holds some of each kind
PROMPT = np.random.default_rng(0).integers(0, 256, 50).tolist()
GREEDY = {"temperature": 0, "ignore_eos": True, "logprobs": 0}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("phi"), "phi3", **LONGROPE, original_max_position_embeddings=BOUNDARY)


@pytest.fixture(scope="module")
def reference(model):
    """A call of transformers' with no cache takes the factors for the length that it is given."""
    module = reference_model(model)
    return torch.no_grad()(lambda tokens: module(torch.tensor([tokens])).logits[0])


def scores(entries):
    return [entry.chosen.logprob for entry in entries]


@pytest.mark.parametrize("runner", ["cpu", "transformers"])
@pytest.mark.parametrize("length", [35, BOUNDARY, BOUNDARY + 1, 50])
def test_each_token_is_that_of_transformers_for_its_length(cluster, model, reference, runner, length):
    client = cluster.client(cluster.target(model, runner=runner, max_num_batched_tokens=8))
    result = client.complete(PROMPT[:length], max_tokens=12, **GREEDY)
    tokens = [*PROMPT[:length], *result.token_ids]
    expected = torch.stack([reference(tokens[:end])[-1] for end in range(length, len(tokens))]).log_softmax(-1)
    assert result.token_ids == expected.argmax(-1).tolist()
    np.testing.assert_allclose(scores(result.logprobs), expected.max(-1).values, atol=1e-3)


@pytest.mark.parametrize("length", [BOUNDARY, BOUNDARY + 1])
def test_a_prompt_is_scored_with_the_factors_for_its_whole_length(cluster, model, reference, length):
    client = cluster.client(cluster.target(model, runner="cpu", max_num_batched_tokens=8))
    result = client.complete(PROMPT[:length], max_tokens=1, prompt_logprobs=0)
    expected = reference(PROMPT[:length]).log_softmax(-1)[range(length - 1), PROMPT[1:length]]
    np.testing.assert_allclose(scores(result.prompt_logprobs[1:]), expected, atol=1e-3)


def test_no_proposal_cached_prefix_or_resumption_moves_the_boundary(cluster, model):
    cold = cluster.client(cluster.target(model, private=True, enable_prefix_caching=False))
    plain = cold.complete(PROMPT[:30], max_tokens=24, **GREEDY)
    tokens, target = [*PROMPT[:30], *plain.token_ids], cluster.target(model, private=True)

    oracle = cluster.scripted(lambda known, budget: tokens[len(known) :][: budget.max_depth])
    for drafter, flags in (
        (oracle, {"num_speculative_tokens": 7}),
        (oracle, {}),
        (cluster.drafter(model, private=True), {"speculative_token_tree": "[[0], [1], [0, 0], [0, 0, 0]]"}),
    ):
        client = cluster.client(target, drafter, **flags)
        # A replica that takes a stream over is given its tokens so far, as these longer prompts are.
        for done in (0, 7, 10, 11, 0):
            result = client.complete(tokens[: 30 + done], max_tokens=24 - done, **GREEDY)
            assert result.token_ids == plain.token_ids[done:]
            assert scores(result.logprobs) == scores(plain.logprobs[done:])
            assert not flags or result.finish.acceptance.accepted_tokens
    assert result.finish.usage.cached_tokens


@pytest.mark.parametrize("kind", ["cpu", "torch", "static"])
def test_a_short_sequence_and_a_long_one_share_a_pass(model, reference, monkeypatch, kind):
    freeze_graphs(monkeypatch)
    flags = static_flags(monkeypatch) if kind == "static" else {"device": "cpu", "runner": kind}
    runner = load(model, longest=64, enforce_eager=True, **flags).runner
    for sequence in range(2):
        runner.open(sequence, short_rope=sequence == 1)
        runner.reserve(sequence, 64)
    long, short = runner.run([Segment(sequence, PROMPT[:8], outputs=8) for sequence in range(2)]).logits.split(8)
    np.testing.assert_allclose(short, reference(PROMPT[:8]), atol=3e-4)
    np.testing.assert_allclose(long, reference(PROMPT)[:8], atol=3e-4)
    with pytest.raises(ValueError, match="outgrown"):
        runner.run([Segment(1, PROMPT[8:])])
