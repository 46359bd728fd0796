"""The sampler on the kernels, against the host's."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from draftwire.engine.backends.torch.transfer import download
from draftwire.engine.runner import Draw
from draftwire.engine.sampling.kernel_sampler import Drawing
from draftwire.engine.sampling.sampler import Sampler, token_logprobs
from draftwire.sampling import Opening, SamplingParams
from tests.support.triton_device import DEVICE

SIZE, STOP = 4500, 7  # more than one block
PATHS = [(), (3,), (3, 3), (3, 4, 1), (9, 9, 9, 9)]
REQUESTS = {
    "greedy": {"temperature": 0, "top_k": 3, "top_p": 0.1},
    "plain": {},
    "hot": {"temperature": 9},
    "top-k": {"top_k": 4, "temperature": 3},
    "top-p": {"top_p": 0.3, "temperature": 2},
    "top-p of nothing": {"top_p": 0},
    "min-p of everything": {"min_p": 1, "top_k": 2},
    "all three": {"top_k": 30, "top_p": 0.7, "min_p": 0.2, "temperature": 2},
    "penalties": {"temperature": 0.3, "repetition_penalty": 1.4, "frequency_penalty": 1.5, "presence_penalty": -1},
    "bias and min_tokens": {"logit_bias": {STOP: 50, 3: -100}, "min_tokens": 3},
}


def sampler_for(name, path=(), constraint=None):
    params = SamplingParams(seed=11, **REQUESTS[name])
    return Sampler(Opening((1, 2, 4, *path), 2, params, frozenset({STOP}), 99), constraint)


def random_logits(seed=0):
    """The tokens that the paths hold are among the best, so that penalties matter."""
    logits = np.random.default_rng(seed).normal(0, 2, (len(PATHS), SIZE)).astype(np.float32)
    logits[:, :10] = logits[:, :10] / 4 + 9
    return logits


def draw_all(logits, draws):
    drawing = Drawing([torch.from_numpy(each).to(DEVICE) for each in logits], draws)
    return drawing.picks(download(drawing.results))


@pytest.mark.parametrize("name", REQUESTS)
def test_tokens_guesses_and_log_probabilities_are_the_hosts(name):
    logits, sampler = random_logits(), sampler_for(name)
    (picks,) = draw_all([logits], [replace(sampler.draw(PATHS), guesses=3, logprobs=2)])
    for row, path, token, guesses, report in zip(logits, PATHS, *picks, strict=True):
        assert token == sampler_for(name, path).sample(row)
        np.testing.assert_allclose(guesses, sampler.guess(row, path, 3), atol=0.01)
        host = token_logprobs(row, token, 2)
        for ours, theirs in zip((report.chosen, *report.top), (host.chosen, *host.top), strict=True):
            assert ours.token_id == theirs.token_id and ours.logprob == pytest.approx(theirs.logprob, abs=1e-5)


def test_a_position_gives_the_same_as_a_node_in_a_batch_and_alone_after_its_path():
    logits = [random_logits(seed) for seed in range(len(REQUESTS))]
    together = draw_all(logits, [replace(sampler_for(name).draw(PATHS), logprobs=1) for name in REQUESTS])
    for name, own, picks in zip(REQUESTS, logits, together, strict=True):
        (alone,) = draw_all([own[2:3]], [replace(sampler_for(name, PATHS[2]).draw([()]), logprobs=1)])
        assert (alone.tokens, alone.logprobs) == (picks.tokens[2:3], picks.logprobs[2:3])


@pytest.mark.parametrize("options", [{"temperature": 0}, {"top_k": 3}, {"top_k": 5, "top_p": 0.5}, {"top_p": 0.002}])
def test_ties_go_to_the_lowest_ids(options):
    logits, params = np.zeros((4, 600), np.float32), SamplingParams(seed=2, **options)
    logits[:, :40] = -30
    (picks,) = draw_all([logits], [Draw(params, range(1, 5))])
    samplers = (Sampler(Opening((0,) * length, length, params, frozenset(), 9)) for length in range(1, 5))
    assert picks.tokens == [sampler.sample(logits[0]) for sampler in samplers] and max(picks.tokens) < 45


def test_a_grammars_mask_applies_before_top_k():
    logits, allowed = random_logits()[:1], np.arange(SIZE) % 1000 == 999
    sampler = sampler_for("top-k", constraint=SimpleNamespace(allowed=lambda: allowed, commit=lambda token: None))
    (picks,) = draw_all([logits], [replace(sampler.draw([()]), allowed=allowed)])
    assert picks.tokens == [sampler.sample(logits[0])] and allowed[picks.tokens[0]]


@pytest.mark.parametrize("name", ["greedy", "all three"])
def test_a_row_that_is_not_finite_gives_no_token_and_harms_no_other(name):
    logits = random_logits()
    logits[0, 5], logits[1, 4400], logits[2] = np.nan, np.inf, -np.inf
    draw = replace(sampler_for(name).draw(PATHS), guesses=2, logprobs=1)
    broken, sound = draw_all([logits, random_logits()], [draw, draw])
    assert broken.tokens == [-1, -1, -1, *sound.tokens[3:]] and broken.guesses == [[], [], [], *sound.guesses[3:]]
