import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import generation

from draftwire.engine.sampling.draws import NO_TOKEN
from draftwire.engine.sampling.host_sampler import HostSampler
from draftwire.engine.sampling.noise import NOISE_RANGE, gumbel
from tests.support.draws import draws_after, sampled_sequence


def sample(logits, *arguments, **params):
    draws = draws_after([sampled_sequence(*arguments, **params)])
    return HostSampler().sample(torch.from_numpy(logits[None]), draws).tokens[0]


def best_guess(logits, path, *arguments, **params):
    draws = draws_after([sampled_sequence(*arguments, **params)], [path])
    return HostSampler().guess(torch.from_numpy(logits[None]), draws, 2).tokens[0, 0]


def floats(*values):
    return np.array(values, np.float32)


@given(
    st.integers(0, 2**64 - 1),
    st.sampled_from([0.3, 1.0, 2.0]),
    st.sampled_from([0, 1, 5, 400]),
    st.sampled_from([1.0, 0.95, 0.3]),
    st.sampled_from([0.0, 0.05]),
    st.sampled_from([1.0, 1.4]),
)
def test_the_token_is_the_argmax_of_transformers_scores_plus_noise(seed, temperature, top_k, top_p, min_p, penalty):
    logits = np.random.default_rng(seed).normal(0, 4, 300).astype(np.float32)
    history = np.argsort(-logits)[:3].tolist()
    scores = torch.tensor(logits[None]).double()
    for processor in [
        generation.RepetitionPenaltyLogitsProcessor(penalty),
        generation.TemperatureLogitsWarper(temperature),
        generation.MinPLogitsWarper(min_p),
        generation.TopKLogitsWarper(top_k or 300),
        generation.TopPLogitsWarper(top_p),
    ]:
        scores = processor(torch.tensor([history]), scores)
    expected = np.argmax(scores[0].numpy() + gumbel(seed, 3, np.arange(300)))
    params = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "min_p": min_p, "repetition_penalty": penalty}
    assert sample(logits, history, seed=seed, **params) == expected
    assert best_guess(logits, (), history, seed=seed, **params) == expected


def test_noise_is_gumbel_bounded_and_independent_between_neighbours():
    ids = np.arange(200_000)
    noise = gumbel(7, 3, ids)
    assert noise.mean() == pytest.approx(np.euler_gamma, abs=0.01)
    assert noise.var() == pytest.approx(np.pi**2 / 6, abs=0.03)
    assert noise.max() - noise.min() < NOISE_RANGE
    for other in (gumbel(8, 3, ids), gumbel(7, 4, ids), gumbel(8, 2, ids), gumbel(7, 3, ids + 1)):
        assert abs(np.corrcoef(noise, other)[0, 1]) < 0.01


@pytest.mark.parametrize("params", [{"temperature": 0}, {"top_k": 1}, {"top_p": 0}])
def test_ties_take_the_lowest_id(params):
    assert {sample(floats(0, 3, 3, 3), seed=seed, **params) for seed in range(20)} == {1}


@pytest.mark.parametrize("temperature", [1e-7, 1e-300])
def test_a_tiny_temperature_is_greedy(temperature):
    assert sample(floats(30, 30.01, -50), temperature=temperature, top_p=0.9) == 1


def test_frequency_and_presence_count_the_output_alone():
    logits = floats(1.0, 0.6, 0.3)
    assert sample(logits, [0, 0], temperature=0, frequency_penalty=2) == 0
    assert sample(logits, [2, 0, 0], 1, temperature=0, presence_penalty=0.3) == 0
    assert sample(logits, [2, 0, 0], 1, temperature=0, frequency_penalty=0.3) == 1
    assert best_guess(logits, [0], [2, 0], 1, temperature=0, frequency_penalty=0.3) == 1


def test_bias_and_min_tokens():
    assert sample(floats(1, 2, 0), temperature=0, logit_bias={2: 5}) == 2
    assert sample(floats(1, 2, 0), [0, 0], 1, stop=[1], temperature=0, min_tokens=2) == 0
    assert sample(floats(1, 2, 0), [0, 0, 0], 1, stop=[1], temperature=0, min_tokens=2) == 1


def test_a_bad_word_bans_its_last_token_after_its_others_in_the_output():
    logits, options = floats(1, 3, 2), {"temperature": 0, "bad_words": ((0, 2, 1),)}
    assert sample(logits, [1, 0, 2], 1, **options) == 2
    assert sample(logits, [1, 2, 2], 1, **options) == 1
    assert sample(logits, [1, 0, 2], 2, **options) == 1
    assert best_guess(logits, [2], [1, 0], 1, **options) == 2
    assert sample(logits, temperature=0, bad_words=((1,), (2,))) == 0


def test_allowed_ids_apply_before_top_k_and_outweigh_any_bias():
    assert sample(floats(1, 30, 2), top_k=1, allowed_token_ids=[0, 2], logit_bias={1: 100}) == 2


def test_logprobs_are_the_log_softmax():
    logits = torch.tensor([[0.0, 2, 1, -3]])
    (result,), expected = HostSampler().score(logits, [3], 2), logits[0].log_softmax(0).tolist()
    assert result.chosen.logprob == pytest.approx(expected[3])
    assert [(top.token_id, top.logprob) for top in result.top] == [(i, pytest.approx(expected[i])) for i in (1, 2)]


def test_logits_that_are_not_finite_give_no_token():
    assert sample(floats(1, np.nan, 0)) == NO_TOKEN
