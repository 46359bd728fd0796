"""The drafter changes the speed and never the output."""

import random
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from safetensors.torch import load_file

from draftwire.client import Chat
from tests.support.cluster import Tree, read_trace
from tests.support.models import TARGET

PROMPTS = [f"Prompt number {index}: {'ab' * index}" for index in range(20)]
TREE = "[[0], [1], [2], [0, 0], [0, 1], [1, 0], [0, 0, 0]]"


def ids(client, prompts=PROMPTS[:4], **options):
    with ThreadPoolExecutor(4) as pool:
        return list(
            pool.map(lambda prompt: client.complete(prompt, **{"max_tokens": 24, **options}).token_ids, prompts)
        )


@pytest.fixture
def fair(cluster):
    """A drafter that is often right and often wrong: the target, coarsely quantized."""
    return cluster.drafter(quantization="int4")


def test_a_chat_gives_what_transformers_gave(cluster, fair):
    result = cluster.client(drafter=fair).complete(
        Chat([{"role": "user", "content": "Hello there"}]), temperature=0, max_tokens=32
    )
    assert result.token_ids == load_file(f"{TARGET}/expected.safetensors")["greedy"].tolist()


@pytest.mark.parametrize(
    "flags", [*({"num_speculative_tokens": k} for k in (1, 4, 8)), {"speculative_token_tree": TREE}, {}]
)
def test_greedy_output_equals_plain(cluster, fair, flags):
    client = cluster.client(drafter=fair, **flags)
    assert ids(client, PROMPTS, temperature=0) == ids(cluster.client(), PROMPTS, temperature=0)
    acceptance = client.info().acceptance
    assert not flags or 0 < acceptance.accepted_tokens < acceptance.draft_tokens


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 0.8},
        {"top_k": 5, "top_p": 0.9, "min_p": 0.02},
        {"temperature": 0, "frequency_penalty": 2, "min_tokens": 10},
        {"temperature": 0.5, "frequency_penalty": -2, "presence_penalty": 1, "repetition_penalty": 1.3},
        {"logit_bias": {257: 6}, "min_tokens": 10},
    ],
)
def test_seeded_output_is_the_same_with_any_drafter(cluster, fair, other_model, options):
    plain = ids(cluster.client(), seed=7, **options)
    for drafter in (fair, cluster.drafter(), cluster.drafter(other_model)):
        for flags in ({"num_speculative_tokens": 4}, {"speculative_token_tree": TREE}):
            assert ids(cluster.client(drafter=drafter, **flags), seed=7, **options) == plain


def test_logprobs_equal_plain_for_accepted_corrected_and_extra_tokens(cluster, fair):
    options = {"seed": 2, "max_tokens": 60, "logprobs": 3, "ignore_eos": True}
    chunks = list(cluster.client(drafter=fair, num_speculative_tokens=2).generate("Hi", **options))
    assert {chunk.drafted_tokens for chunk in chunks[1:]} == {0, 1, 2}
    logprobs = [entry for chunk in chunks for entry in chunk.logprobs]
    assert logprobs == cluster.client().complete("Hi", **options).logprobs
    assert len(logprobs) == 60 and all(entry.chosen.logprob < 0 and len(entry.top) == 3 for entry in logprobs)
    assert all(entry.chosen.text == bytes([entry.chosen.token_id]) for entry in logprobs if entry.chosen.token_id < 256)


def test_seeds_repeat_alone_and_among_others_and_fresh_ones_vary(cluster, fair):
    client = cluster.client(drafter=fair, num_speculative_tokens=3)
    alone = {seed: client.complete("Hi", seed=seed, max_tokens=24).token_ids for seed in (0, 7)}
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda seed: client.complete("Hi", seed=seed, max_tokens=24), [0, 7, *[None] * 20]))
    assert [result.token_ids for result in results[:2]] == [alone[0], alone[7]]
    assert len({tuple(result.token_ids) for result in results}) >= 21
    assert client.complete("Hi", seed=results[-1].finish.seed, max_tokens=24).token_ids == results[-1].token_ids


def test_statistics_are_all_for_a_perfect_drafter_and_none_for_a_wrong_one(cluster, tmp_path):
    options = {"seed": 5, "max_tokens": 21, "ignore_eos": True}
    perfect = cluster.client(drafter=cluster.drafter(), num_speculative_tokens=4, trace=str(tmp_path / "trace"))
    result = perfect.complete([1, 2], **options)
    assert vars(result.finish.acceptance) == {"rounds": 5, "drafts": 4, "draft_tokens": 16, "accepted_tokens": 16}
    first, *later = read_trace(tmp_path / "trace")
    assert (first["committed"], first["tokens"]) == (2, [])
    assert [(line["committed"], line["parents"], line["accepted"]) for line in later] == [
        (committed, [-1, 0, 1, 2], [0, 1, 2, 3]) for committed in (3, 8, 13, 18)
    ]
    assert later[0]["tokens"] == result.token_ids[1:5]

    wrong = cluster.scripted(lambda tokens, budget: [(result.token_ids[len(tokens) - 2] + 1) % 256])
    acceptance = cluster.client(drafter=wrong, num_speculative_tokens=4).complete([1, 2], **options).finish.acceptance
    assert (acceptance.draft_tokens, acceptance.accepted_tokens) == (19, 0)


def crash(tokens, budget):
    raise RuntimeError("a drafter's bug")


@pytest.mark.parametrize(
    "script",
    [
        crash,
        lambda tokens, budget: time.sleep(0.3) or [1],
        lambda tokens, budget: [999],
        lambda tokens, budget: [random.randrange(256) for _ in range(200)],
        lambda tokens, budget: Tree((1, 2), (1, 0), (1, 1)),
        lambda tokens, budget: Tree((1, 2), (-1, 0), (1, float("nan"))),
    ],
)
@pytest.mark.parametrize("flags", [{}, {"num_speculative_tokens": 3}])
def test_a_drafter_that_fails_lags_or_sends_nonsense_changes_nothing(cluster, script, flags):
    client = cluster.client(drafter=cluster.scripted(script), draft_timeout=0.1, **flags)
    assert ids(client, seed=1) == ids(cluster.client(), seed=1)
