"""The device's sampler on the Triton kernels."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from draftwire.engine.backends.torch.device_sampler import DeviceSampler
from draftwire.engine.backends.triton.kernels import sampling
from draftwire.engine.sampling.draws import Draws
from draftwire.sampling import SamplingParams
from tests.draftwire.engine.backends.test_device_sampler import HOST, AgainstTheHost
from tests.support.triton_device import DEVICE


class TestTriton(AgainstTheHost):
    sampler = DeviceSampler(sampling)
    device = DEVICE

    def test_a_real_vocabulary(self):
        logits = 3 * torch.randn(1, 151936, generator=torch.manual_seed(0)).to(DEVICE)
        self.check(logits, Draws([0], [SamplingParams(seed=1, top_k=20, top_p=0.8, logprobs=5)], [3]))

    @pytest.mark.parametrize(
        "options",
        [
            {"top_k": 50},
            {"top_k": 3000, "top_p": 0.9},
            {"top_k": 4400, "min_p": 0.1},
            {"top_p": 0.95},
            {"top_p": 0.4, "temperature": 100},
        ],
    )
    def test_exactly_the_hosts_tokens_stay_when_many_tie_at_the_cut(self, options, monkeypatch):
        logits = torch.randn(1, 4500, generator=torch.manual_seed(0)).round(decimals=1).to(DEVICE)
        draws = Draws([0], [replace(SamplingParams(seed=1), **options)], [3])
        scores, largest = [], sampling.largest
        monkeypatch.setattr(sampling, "largest", lambda own, *rest: scores.append(own.cpu()) or largest(own, *rest))
        self.check(logits, draws)
        guessed = HOST.guess(logits, draws, 4500).tokens[0]
        assert np.flatnonzero(scores[0][0].isfinite()).tolist() == sorted(guessed[guessed >= 0])
