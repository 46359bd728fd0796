"""A layer with a window keeps only that, and nothing else changes."""

from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from draftwire.engine.backends.cpu.cpu_backend import CpuBackend
from draftwire.engine.backends.torch.torch_backend import TorchBackend
from draftwire.engine.runner import Segment
from draftwire.engine.runners.paged import PagedRunner
from draftwire.engine.runners.parallel.leader import LeaderRunner, repeat_step
from draftwire.engine.scheduler import CachedSequence, Scheduler
from draftwire.tree import TokenTree
from tests.support.cluster import eventually, is_empty, target_load
from tests.support.models import load_network, make_model, start_sequence
from tests.support.runners import load

TOKENS = np.random.default_rng(0).integers(0, 256, 1600).tolist()
WINDOW, CHUNK = 40, 100
SMALL = {"sliding_window": WINDOW, "max_position_embeddings": 4096, "hidden_size": 16, "intermediate_size": 16}
TOKEN_BYTES = 4 * 2 * 2 * 16 * 4  # four layers of two heads, padded


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Three layers with a window, and one without."""
    folder = tmp_path_factory.mktemp("model")
    return make_model(folder, "gemma3_text", **SMALL, num_hidden_layers=4, sliding_window_pattern=4)


@pytest.fixture(scope="module")
def expected(model):
    """From one pass, in which no page is behind a window yet."""
    runner = new_runner(model, len(TOKENS))
    return runner.run([Segment(start_sequence(runner, 0, len(TOKENS)), TOKENS, outputs=len(TOKENS))]).logits


def new_runner(model, slots, backend=None, **options):
    backend = backend or CpuBackend(torch.float32)
    return PagedRunner(load_network(model, backend), backend, slots, prefill_rows=CHUNK, **options)


def prefill(runner, sequence, tokens):
    """The last logits, and how many tokens were cached."""
    runner.open(sequence, tokens[:-1])
    cached = runner.length(sequence)
    for start in range(cached, len(tokens), CHUNK):
        assert runner.can_reserve(sequence, len(tokens))
        runner.reserve(sequence, len(tokens))
        logits = runner.run([Segment(sequence, tokens[start : start + CHUNK], outputs=1)]).logits
    runner.reserve(sequence, len(tokens))
    return logits[0], cached


def test_a_sequence_outgrows_the_cache_in_chunks_and_trees_with_the_same_bits(model, expected):
    runner = new_runner(model, 960)
    assert runner.total_slots == 960 and runner.capabilities.sequence_slots == 1680
    assert torch.equal(prefill(runner, 0, TOKENS[:1400])[0], expected[1399])
    for root in range(1400, 1596, 4):
        runner.reserve(0, root + 7)
        first, second, third = TOKENS[root + 1 : root + 4]
        tree = TokenTree((0, first, 0, second, 0, third), (-1, -1, 1, 1, 0, 3))
        logits = runner.run([Segment(0, [TOKENS[root]], tree, outputs=7)]).logits
        assert torch.equal(logits[[0, 2, 4, 6]], expected[root : root + 4])
        runner.commit({0: [1, 3, 5]})
    assert runner.total_slots - runner.free_slots == (1600 + 3 * 64) // 4
    runner.release(0)
    assert runner.free_slots == runner.total_slots


@pytest.mark.parametrize(
    ("slots", "shared", "cached"), [(1600, 1500, 1488), (1600, 300, 288), (960, 1500, 1488), (960, 300, 0)]
)
def test_a_prefix_is_reused_if_the_window_before_its_end_is_still_cached(model, expected, slots, shared, cached):
    runner = new_runner(model, slots)
    prefill(runner, 0, TOKENS[:1510])
    runner.release(0)
    logits, found = prefill(runner, 1, TOKENS[:shared])
    assert found == cached and torch.equal(logits, expected[shared - 1])


def test_sequences_that_share_a_prefix_share_its_window_until_each_has_moved_on(model, expected):
    runner = new_runner(model, 960)
    prefill(runner, 0, TOKENS[:321])
    free = runner.free_slots
    assert prefill(runner, 1, TOKENS[:321])[1] == 320 and runner.free_slots == free - 16
    for sequence in (0, 1):
        for start in range(321, 921, CHUNK):
            runner.reserve(sequence, start + CHUNK)
            logits = runner.run([Segment(sequence, TOKENS[start : start + CHUNK], outputs=1)]).logits
        assert torch.equal(logits[0], expected[920])


def test_a_pass_past_the_lookahead_is_refused_only_when_there_is_no_memory(model):
    runner = new_runner(model, 960)
    with pytest.raises(ValueError, match="past the lookahead"):
        runner.run([Segment(start_sequence(runner, 0, 1500), TOKENS[:1500])])
    runner.run([Segment(0, TOKENS[:700])])
    assert runner.length(0) == 700


def test_a_long_prompt_whose_window_another_holds_takes_its_memory_back(model):
    class Prompt(CachedSequence):
        def reusable_prefix(self):
            return TOKENS[:CHUNK]

    scheduler, older, younger = Scheduler(new_runner(model, 944), 8, CHUNK), Prompt(), Prompt()
    assert scheduler.reserve([older], [1500]) == [older]
    scheduler.run([Segment(older.number, TOKENS[:CHUNK])])
    assert scheduler.reserve([older, younger], [1500, CHUNK]) == [older, younger]
    scheduler.run([Segment(older.number, TOKENS[CHUNK : 2 * CHUNK])])
    assert scheduler.reserve([older, younger], [1500, CHUNK]) == [older]
    assert scheduler.load().preemptions == 1


def test_other_ranks_give_back_the_same_pages(model):
    follower = new_runner(model, 960)
    leader = LeaderRunner(new_runner(model, 960), SimpleNamespace(broadcast=lambda step: repeat_step(follower, step)))
    prefill(leader, 0, TOKENS[:1200])
    leader.run([Segment(start_sequence(leader, 1, 16), [1])])
    assert follower.free_slots == leader.free_slots > 960 - 1200 // 3


def test_torch_gives_pages_back_when_every_layer_has_a_window(tmp_path):
    folder = make_model(tmp_path, "mistral", **SMALL)
    small, native = new_runner(folder, 720, TorchBackend(torch.float32)), new_runner(folder, 1024)
    torch.testing.assert_close(prefill(small, 0, TOKENS[:1000]), prefill(native, 0, TOKENS[:1000]), atol=1e-4, rtol=0)
    assert small.total_slots - small.free_slots == 64


def test_the_default_context_is_what_one_sequence_can_reach(model):
    loaded = load(model, longest=None, kv_cache_memory_bytes=1024 * TOKEN_BYTES)
    assert (loaded.runner.total_slots, loaded.info.max_model_len) == (1024, 1456)


def test_prompts_longer_than_the_cache_wait_for_each_other_and_get_their_tokens(cluster, model):
    flags = {"private": True, "kv_cache_memory_bytes": 900 * TOKEN_BYTES, "max_num_batched_tokens": CHUNK}
    tight, drafter = cluster.target(model, **flags), cluster.drafter(model, **flags)
    drafted, plain = (
        cluster.client(tight, drafter, num_speculative_tokens=3),
        cluster.client(cluster.target(model, private=True)),
    )

    def results(client):
        def one(seed):
            return client.complete(TOKENS[seed % 2 :][: 1000 - 320 * seed], seed=seed, max_tokens=20, ignore_eos=True)

        with ThreadPoolExecutor(4) as pool:
            return list(pool.map(one, range(4)))

    assert [each.token_ids for each in results(drafted)] == [each.token_ids for each in results(plain)]
    eventually(lambda: is_empty(target_load(tight)))
