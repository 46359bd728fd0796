"""Linear attention: where a prefix can be reused from, and what happens when there is no room for a state."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from draftwire.engine.backends.cpu.cpu_backend import CpuBackend
from draftwire.engine.backends.torch.torch_backend import TorchBackend
from draftwire.engine.runner import Segment
from draftwire.engine.runners.paged import PagedRunner
from tests.support.cluster import eventually, is_empty, target_load
from tests.support.families import make_family
from tests.support.frozen_graph import FrozenGraph
from tests.support.models import load_network, start_sequence

TOKENS = np.random.default_rng(0).integers(0, 256, 1400).tolist()


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_family("qwen3_5_moe_text", tmp_path_factory)


def new_runner(model, backend=None, states=64):
    backend = backend or CpuBackend(torch.float32)
    return PagedRunner(load_network(model, backend), backend, 8192, states=states)


def serve(runner, tokens, prompt, chunk=200):
    """The last logits, and how many tokens were cached."""
    cached = runner.length(start_sequence(runner, 0, len(tokens), tokens[: prompt - 1]))
    for start in range(cached, prompt, chunk):
        output = runner.run([Segment(0, tokens[start : min(start + chunk, prompt)], outputs=1)])
    for token in tokens[prompt:]:
        output = runner.run([Segment(0, [token], outputs=1)])
    runner.release(0)
    return output.logits.numpy(), cached


@pytest.mark.parametrize(
    ("shared", "cached"), [(1350, 1344), (1343, 1280), (1295, 1280), (1100, 992), (600, 384), (300, 0)]
)
def test_a_prefix_is_reused_up_to_the_last_stored_state(model, shared, cached):
    runner = new_runner(model)
    serve(runner, TOKENS[:1350], prompt=1300)
    later = [*TOKENS[:shared], 261, 261]
    logits, found = serve(runner, later, len(later))
    assert found == cached
    np.testing.assert_array_equal(logits, serve(new_runner(model), later, len(later), chunk=77)[0])


def test_the_same_prompt_finds_a_state_even_if_it_ends_with_a_page(model):
    runner = new_runner(model)
    assert [serve(runner, TOKENS[:80], prompt=64)[1] for _ in range(3)] == [0, 48, 48]


def test_stored_states_give_way_to_sequences(model):
    runner = new_runner(model, states=2)
    serve(runner, TOKENS[:40], 40)
    for sequence in (1, 2):
        start_sequence(runner, sequence)
    runner.open(3, TOKENS[:39])
    assert runner.length(3) == 0 and not runner.can_reserve(3, 40)
    runner.release(1)
    assert runner.can_reserve(3, 40)


def test_torch_stores_the_same_states_and_replays_no_pass(model):
    runner, native = new_runner(model, TorchBackend(torch.float32, "cpu", FrozenGraph)), new_runner(model)
    for tokens in (TOKENS[:190], TOKENS[:220], TOKENS[500:690]):
        (ours, cached), (expected, natively) = (serve(each, tokens, len(tokens) - 9) for each in (runner, native))
        assert cached == natively
        np.testing.assert_allclose(ours, expected, atol=3e-4)


def test_more_requests_than_states_all_get_their_tokens(cluster, model):
    tight = cluster.target(model, private=True, kv_cache_memory_bytes=450_000, max_model_len=128)
    drafter = cluster.drafter(model, private=True, kv_cache_memory_bytes=450_000)
    clients = (
        cluster.client(tight, drafter, num_speculative_tokens=3),
        cluster.client(cluster.target(model, private=True)),
    )

    def tokens(client):
        def one(seed):
            return client.complete(TOKENS[: 20 + 5 * seed], seed=seed, max_tokens=30, ignore_eos=True).token_ids

        with ThreadPoolExecutor(8) as pool:
            return list(pool.map(one, range(8)))

    assert tokens(clients[0]) == tokens(clients[1])
    eventually(lambda: is_empty(target_load(tight)))


def test_threads_that_share_a_heads_columns_store_and_resume_the_same_state(model):
    runner = new_runner(model, CpuBackend(torch.float32, threads=64))
    serve(runner, TOKENS[:52], prompt=50)
    logits, cached = serve(runner, TOKENS[:60], prompt=58)
    assert cached
    np.testing.assert_array_equal(logits, serve(new_runner(model), TOKENS[:60], prompt=58)[0])
