"""The three programs on the kernels, over gRPC."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from draftwire.engine.backends.torch import device_sampler
from tests.support.models import EOS, SOME_TOKENS, VOCAB, make_model, reference_model
from tests.support.processes import run
from tests.support.triton_device import DEVICE, FLAGS, PATIENT

TREE = "[[0], [1], [0, 0], [1, 0], [0, 0, 0]]"
PROMPT = SOME_TOKENS[:18]
REQUESTS = [
    {"temperature": 0, "prompt_logprobs": 1, "ignore_eos": True},
    {"seed": 1, "temperature": 1.5, "top_k": 20, "top_p": 0.9, "frequency_penalty": 1, "repetition_penalty": 1.2},
    {"seed": 2, "logit_bias": {EOS: 30}, "min_tokens": 3},
    {"seed": 3, "regex": "[a-f]{4}!"},
]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_model(
        tmp_path_factory.mktemp("model"), num_hidden_layers=1, intermediate_size=60, num_key_value_heads=1
    )


def complete(client, options):
    return client.complete(PROMPT, max_tokens=6, logprobs=2, **options)


def bits(results):
    """Log-probabilities show a change that the tokens would hide."""
    return [(result.token_ids, result.logprobs) for result in results]


@pytest.fixture(scope="module")
def plain(shared_cluster, model):
    client = shared_cluster.client(shared_cluster.target(model, enable_prefix_caching=False, **FLAGS))
    return [complete(client, options) for options in REQUESTS]


def test_plain_output_is_that_of_transformers_and_of_the_hosts_sampler(cluster, model, plain):
    greedy = plain[0].token_ids
    with torch.no_grad():
        logits = reference_model(model)(torch.tensor([PROMPT + greedy])).logits[0]
    assert greedy == logits[len(PROMPT) - 1 : -1].argmax(1).tolist()
    native = cluster.client(cluster.target(model))
    for options, ours in zip(REQUESTS, plain, strict=True):
        theirs = complete(native, options)
        assert ours.token_ids == theirs.token_ids
        for scores in ("logprobs", "prompt_logprobs"):
            own, expected = (
                [each.chosen.logprob for each in getattr(result, scores) if each] for result in (ours, theirs)
            )
            assert own == pytest.approx(expected, abs=1e-4, nan_ok=True)  # nothing predicts the first token
    assert plain[2].token_ids[3:] == [EOS]


@pytest.mark.parametrize("flags", [{"num_speculative_tokens": 3}, {"speculative_token_tree": TREE}, {}])
def test_drafts_in_a_batch_on_a_warm_cache_change_no_bit_and_no_logits_leave_the_device(
    cluster, model, plain, flags, monkeypatch
):
    client = cluster.client(cluster.target(model, **FLAGS), cluster.drafter(model, **FLAGS), **flags, **PATIENT)
    client.complete(PROMPT, max_tokens=1)
    widths, download = set(), device_sampler.download
    monkeypatch.setattr(
        device_sampler,
        "download",
        lambda tensors: widths.update(each.shape[-1] for each in tensors) or download(tensors),
    )
    with ThreadPoolExecutor(len(REQUESTS)) as pool:
        results = list(pool.map(lambda options: complete(client, options), REQUESTS))
    assert bits(results) == bits(plain)
    assert results[1].finish.usage.cached_tokens == 16 and 0 < max(widths) < VOCAB
    assert not flags or results[1].finish.acceptance.accepted_tokens >= 3


def test_info_and_status_say_which_targets_are_exact(cluster, model):
    clients = [cluster.client(cluster.target(model, **flags)) for flags in (FLAGS, {"runner": "torch"})]
    kernels, other = (client.info().model for client in clients)
    assert (kernels.runner, kernels.exact, other.exact) == ("triton", True, False)
    assert "Triton 3." in kernels.arithmetic and kernels.arithmetic in kernels.identity
    assert " exact " in (status := run("draftwire", "status", f"--server={clients[0].address}").stdout)
    assert "not exact" not in status


def test_the_command_line_starts_all_three(model, plain):
    runners = ("--target-runner=triton", f"--target-device={DEVICE}"), ("--target-runner=cpu",)
    options = "--draft-model=suffix", "--max-model-len=64", "--temperature=0", "--max-tokens=4"
    ours, native = (
        run("draftwire", "generate", "abab", f"--target-model={model}", *options, *each) for each in runners
    )
    assert ours.returncode == 0 and ours.stdout == native.stdout != "", ours.stderr
