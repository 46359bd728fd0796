"""The device's sampler against the host's. `triton/test_sampling.py` runs the same cases on the Triton kernels."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from unittest.mock import MagicMock

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from draftwire.engine.backends.torch import torch_sampling
from draftwire.engine.backends.torch.device_sampler import DeviceSampler
from draftwire.engine.sampling.draws import NO_TOKEN, Draws
from draftwire.engine.sampling.host_sampler import HostSampler
from draftwire.sampling import SamplingParams
from tests.support.draws import draws_after, sampled_sequence
from tests.support.runners import needs_cuda

HOST = HostSampler()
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
    "bans": {"allowed_token_ids": [3, 4, 5, 4400, 9000], "bad_words": ((5,), (4, 3), (3, 3, 4))},
}


def sequence_for(name, path=(), logprobs=2):
    return sampled_sequence((1, 2, 4, *path), 2, {STOP}, seed=11, logprobs=logprobs, **REQUESTS[name])


def assert_close(reports, expected):
    for report, host in zip(reports, expected, strict=True):
        for ours, theirs in zip((report.chosen, *report.top), (host.chosen, *host.top), strict=True):
            assert ours.token_id == theirs.token_id and ours.logprob == pytest.approx(theirs.logprob, abs=1e-5)


class AgainstTheHost:
    sampler: DeviceSampler
    device = "cpu"

    def random_logits(self, seed=0):
        """The tokens that the paths hold are among the best, so that penalties matter."""
        logits = np.random.default_rng(seed).normal(0, 2, (len(PATHS), SIZE)).astype(np.float32)
        logits[:, :10] = logits[:, :10] / 4 + 9
        return torch.from_numpy(logits).to(self.device)

    def check(self, logits, draws):
        before = logits.clone()
        ours, theirs = (each.sample(logits, draws) for each in (self.sampler, HOST))
        assert ours.tokens.tolist() == theirs.tokens.tolist() and list(ours.logprobs) == list(theirs.logprobs)
        assert_close(ours.logprobs.values(), theirs.logprobs.values())
        torch.testing.assert_close(logits, before, rtol=0, atol=0, equal_nan=True)
        return ours.tokens.tolist()

    def check_guesses(self, logits, draws, count):
        ours, theirs = (each.guess(logits, draws, count) for each in (self.sampler, HOST))
        assert ours.tokens.tolist() == theirs.tokens.tolist()
        np.testing.assert_allclose(ours.confidences, theirs.confidences, atol=0.01)

    @pytest.mark.parametrize("name", REQUESTS)
    def test_tokens_guesses_and_log_probabilities(self, name):
        logits, draws = self.random_logits(), draws_after([sequence_for(name)], PATHS)
        self.check(logits, draws)
        self.check_guesses(logits, draws, 3)

    def test_rows_in_any_order_of_which_some_want_log_probabilities(self):
        wishes = zip(("hot", "penalties", "greedy", "top-k"), (None, 3, None, 0), strict=True)
        draws = draws_after([sequence_for(name, logprobs=count) for name, count in wishes])
        self.check(self.random_logits(), replace(draws, rows=[4, 0, 2, 4]))

    @pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
    def test_a_drafters_own_logits_of_any_type_and_of_a_smaller_vocabulary(self, dtype):
        draws = draws_after([sequence_for("bias and min_tokens")], PATHS)
        self.check_guesses(self.random_logits().to(dtype)[:, :STOP], draws, STOP + 1)

    def test_the_scores_of_given_tokens(self):
        arguments = self.random_logits()[1:], [0, 4499, 17, 3], 2
        assert_close(self.sampler.score(*arguments), HOST.score(*arguments))

    def test_a_position_gives_the_same_as_a_node_in_a_batch_and_alone_after_its_path(self):
        logits = torch.cat([self.random_logits(seed) for seed in range(len(REQUESTS))])
        together = self.sampler.sample(logits, draws_after([sequence_for(name) for name in REQUESTS], PATHS))
        for name, row in zip(REQUESTS, range(2, len(logits), len(PATHS)), strict=True):
            alone = self.sampler.sample(logits[row : row + 1], draws_after([sequence_for(name, PATHS[2])]))
            assert (alone.tokens[0], alone.logprobs[0]) == (together.tokens[row], together.logprobs[row])

    @pytest.mark.parametrize(
        "options", [{"temperature": 0}, {"top_k": 3}, {"top_k": 5, "top_p": 0.5}, {"top_p": 0.002}]
    )
    def test_ties_go_to_the_lowest_ids(self, options):
        logits = torch.zeros(4, 600, device=self.device)
        logits[:, :40] = -30
        draws = Draws(range(4), [SamplingParams(seed=2, logprobs=3, **options)] * 4, range(1, 5))
        assert max(self.check(logits, draws)) < 45

    def test_a_grammars_mask_applies_before_top_k_and_to_its_own_draw(self):
        allowed = np.arange(SIZE) % 1000 == 999
        draws = replace(draws_after([sequence_for("top-k")], PATHS[:2]), allowed={1: allowed})
        assert allowed[self.check(self.random_logits(), draws)].tolist() == [False, True]

    @pytest.mark.parametrize("name", ["greedy", "all three"])
    def test_a_row_that_is_not_finite_gives_no_token_and_harms_no_other(self, name):
        logits, draws = self.random_logits(), draws_after([sequence_for(name)], PATHS)
        sound = self.check(logits, draws)
        logits[0, 5], logits[1, 4400], logits[2] = np.nan, np.inf, -np.inf
        assert self.check(logits, draws) == [NO_TOKEN] * 3 + sound[3:]
        self.check_guesses(logits, draws, 2)


class TestTorch(AgainstTheHost):
    sampler = DeviceSampler(torch_sampling)


parameters = st.builds(
    SamplingParams,
    temperature=st.sampled_from([0, 1e-60, 0.3, 1, 100]),
    top_k=st.sampled_from([0, 1, 7, 5000]),
    top_p=st.sampled_from([0, 0.37, 0.93, 1]),
    min_p=st.sampled_from([0, 0.05, 1]),
    seed=st.integers(0, (1 << 64) - 1),
)


@given(st.lists(parameters, min_size=1, max_size=4), st.integers(0, 1000))
def test_torch_draws_the_hosts_tokens_under_any_parameters(batch, seed):
    positions = range(1, 13)
    # Rounded, so that there are ties to break.
    logits = (2 * torch.randn(len(batch) * len(positions), 700, generator=torch.manual_seed(seed))).round(decimals=1)
    draws = Draws(range(len(logits)), [params for params in batch for _ in positions], [*positions] * len(batch))
    TestTorch().check(logits, draws)


GREEDY = Draws([0], [SamplingParams(temperature=0)], [1])


def test_another_thread_waits_for_its_own_pass_and_then_takes_the_side_stream(monkeypatch):
    cuda, sampler = MagicMock(), DeviceSampler(torch_sampling)
    for name in ("Stream", "stream", "current_stream", "device_of"):
        monkeypatch.setattr(torch.cuda, name, getattr(cuda, name))
    monkeypatch.setattr(torch.Tensor, "is_cuda", True)
    cuda.current_stream().record_event.side_effect = cuda.first_pass, cuda.next_pass
    first, following = torch.eye(3), torch.eye(3)
    sampler.note_pass(first)
    sampler.note_pass(following)

    sampler.sample(first, GREEDY)
    assert not cuda.stream.called and not cuda.first_pass.synchronize.called
    with ThreadPoolExecutor() as pool:
        pool.submit(sampler.sample, first, GREEDY).result()
    cuda.stream.assert_called_with(cuda.Stream())
    assert cuda.first_pass.synchronize.called and not cuda.next_pass.synchronize.called


@needs_cuda
def test_on_cuda_another_thread_sees_complete_logits_and_overtakes_the_next_pass():
    sampler, logits = DeviceSampler(torch_sampling), torch.zeros(1, 100, device="cuda")
    with ThreadPoolExecutor(1) as pool:
        for token in (5, 7):  # the first turn allocates memory and loads kernels, either of which may wait
            torch.cuda._sleep(1 << 27)
            logits[:, token].fill_(token)
            sampler.note_pass(logits)
            torch.cuda._sleep(1 << 31)
            assert pool.submit(sampler.sample, logits, GREEDY).result().tokens.tolist() == [token]
    assert not torch.cuda.current_stream().query()
