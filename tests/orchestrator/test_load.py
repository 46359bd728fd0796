"""Many requests at once: batching, memory, the prefix cache, and requests that end badly."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from draftwire.client import Client
from draftwire.errors import DeadlineError, OverloadedError
from orchestrator.rounds.loop import RoundLoop
from tests.support.cluster import drafter_load, eventually, is_empty, target_load
from tests.support.models import EOS, FIXTURES, TARGET
from tests.support.processes import serving

TOKEN_BYTES = 8 * 2 * (16 + 16) * 4  # of the fixture target's cache
SCHEMA = '{"type": "object", "properties": {"a": {"type": "string"}}, "required": ["a"]}'
MIXED = [
    {"temperature": 0},
    {"temperature": 0.7, "top_k": 20},
    {"top_p": 0.8, "logprobs": 2},
    {"min_p": 0.1, "repetition_penalty": 1.3},
    {"presence_penalty": 1, "frequency_penalty": -1, "min_tokens": 10},
    {"logit_bias": {65: 3, EOS: 2}, "stop": "AA"},
    {"ignore_eos": True, "stop_token_ids": [3]},
    {"json_schema": SCHEMA},
]


def ask_mixed(client, index):
    result = client.complete(f"{index % 5} {'word ' * (index % 11)}", seed=index, max_tokens=40, **MIXED[index % 8])
    return result.token_ids, result.text, result.logprobs


@pytest.fixture(scope="module")
def mixed_alone(shared_cluster):
    plain = shared_cluster.client()
    return [ask_mixed(plain, index) for index in range(32)]


@pytest.mark.parametrize("tokens", [65536, 256])
@pytest.mark.parametrize("draft_model", [TARGET, str(FIXTURES / "speculators-eagle3-a")])
def test_32_mixed_requests_get_what_they_get_alone(cluster, mixed_alone, tokens, draft_model):
    flags = {"private": True, "kv_cache_memory_bytes": tokens * TOKEN_BYTES, "max_num_batched_tokens": 32}
    target = cluster.target(**flags)
    drafter = cluster.drafter(draft_model, **{**flags, "kv_cache_memory_bytes": tokens * TOKEN_BYTES // 2})

    loaded = cluster.client(target, drafter, speculative_token_tree="[[0], [1], [0, 0]]")
    with ThreadPoolExecutor(32) as pool:
        together = list(pool.map(lambda index: ask_mixed(loaded, index), range(32)))
    assert together == mixed_alone
    assert (target_load(target).preemptions > 0) == (tokens == 256)
    eventually(lambda: is_empty(target_load(target)) and is_empty(drafter_load(drafter)))


@pytest.mark.parametrize("tokens", [4096, 320])
def test_a_warm_chat_equals_a_cold_one_and_caches_as_much_as_plain(cluster, tokens):
    def five_turns(client):
        history, results = [], []
        for turn in range(5):
            history += list(f"Question number {turn}?".encode())
            results.append(client.complete(history, seed=turn, max_tokens=19 + turn, ignore_eos=True))
            history += results[-1].token_ids
            client.complete([turn] * 40, max_tokens=1)  # takes pages in between, so that the chat's are scattered
        return [result.token_ids for result in results], [result.finish.usage for result in results]

    flags = {"private": True, "kv_cache_memory_bytes": tokens * TOKEN_BYTES}
    cold_ids, cold = five_turns(cluster.client(cluster.target(enable_prefix_caching=False)))
    plain_ids, plain = five_turns(cluster.client(cluster.target(**flags)))
    drafted_ids, drafted = five_turns(
        cluster.client(cluster.target(**flags), cluster.drafter(**flags), num_speculative_tokens=5)
    )
    assert drafted_ids == plain_ids == cold_ids
    assert drafted == plain
    assert [usage.cached_tokens for usage in cold] == [0] * 5
    earlier = [(usage.prompt_tokens + usage.completion_tokens - 1) // 16 * 16 for usage in plain[:-1]]
    assert [usage.cached_tokens for usage in plain] == [0, *earlier]


def test_no_cache_is_left_held_however_requests_end(cluster, brake, tmp_path):
    brake.release()
    target, drafter = cluster.target(private=True), cluster.drafter(private=True)
    flags = "--target", target.address, "--draft", drafter.address, "--listen", "127.0.0.1:0"

    def both_empty():
        return is_empty(target_load(target)) and is_empty(drafter_load(drafter))

    with serving(tmp_path / "log", "draftwire", "serve", *flags) as (process, address), Client(address) as client:

        def ask(index):
            prompt = "private words " * random.Random(index).randint(1, 5)
            match index % 4:
                case 0:
                    assert client.complete(prompt, logit_bias={EOS: 5}).finish.reason == "stop"
                case 1:
                    assert client.complete(prompt, max_tokens=5, ignore_eos=True).finish.reason == "length"
                case 2:
                    next(client.generate(prompt, ignore_eos=True))
                case 3:
                    with pytest.raises(DeadlineError):
                        client.complete(prompt, ignore_eos=True, timeout=0.001 * (index % 40 + 1))

        with ThreadPoolExecutor(8) as pool:
            list(pool.map(ask, range(200)))
        eventually(lambda: both_empty() and client.info().running == client.info().waiting == 0)

        brake.stop_at(24)
        streams = [client.generate("Hi", ignore_eos=True) for _ in range(4)]
        for stream in streams:
            next(stream)
        assert not is_empty(target_load(target))
        process.kill()
        eventually(both_empty)
    log = (tmp_path / "log").read_text()
    assert "request " in log and "private words" not in log and "Traceback" not in log


def test_a_finished_request_does_not_cancel_its_call_to_the_target(cluster, monkeypatch):
    endings, ended = [], RoundLoop._fail
    monkeypatch.setattr(RoundLoop, "_fail", lambda self, ending: endings.append(ending.status) or ended(self, ending))
    cluster.client().complete("Hi", max_tokens=2)
    assert eventually(lambda: endings) == ["OK"]


def test_past_the_queue_requests_are_refused_and_the_others_finish(cluster, gate):
    client = cluster.client(max_num_seqs=1, max_num_queued=2, **gate.flags)
    with ThreadPoolExecutor(3) as pool:
        admitted = [pool.submit(client.complete, "Hi", max_tokens=4, ignore_eos=True) for _ in range(3)]
        eventually(lambda: (client.info().running, client.info().waiting) == (1, 2))
        with pytest.raises(OverloadedError, match="queue is full"):
            client.complete("Hi")
        gate.opened.set()
        assert [len(future.result().token_ids) for future in admitted] == [4] * 3
