"""Where output ends, when a perfect drafter makes every round a long run."""

import pytest

from draftwire.client import Completion
from draftwire.errors import InvalidRequestError
from tests.support.models import EOS, TARGET, copy_model

K = 5
# Only letters can be sampled, and none twice, so that each token is one character that marks its place.
LETTERS = {"seed": 1, "logit_bias": dict.fromkeys(range(65, 123), 100), "repetition_penalty": 1.2, "logprobs": 1}


@pytest.fixture
def plain(cluster):
    return cluster.client()


@pytest.fixture
def perfect(cluster):
    return cluster.client(drafter=cluster.drafter(), num_speculative_tokens=K)


@pytest.fixture
def text(plain):
    text = plain.complete("1, 2, 3,", max_tokens=20, **LETTERS).text
    assert len(set(text)) == 20
    return text


def outcome(client, **options):
    result = client.complete("1, 2, 3,", **{"max_tokens": 20, **LETTERS, **options})
    return result.text, result.finish.reason, result.finish.usage.completion_tokens, result.token_ids, result.logprobs


def test_nothing_follows_a_stop_token_at_any_offset(cluster, plain, text):
    # This drafter, unlike ours, goes on past the stop.
    heedless = cluster.scripted(lambda tokens, budget: list(text[len(tokens) - 8 :][:K].encode()))
    client = cluster.client(drafter=heedless, num_speculative_tokens=K)
    for offset in range(2 * K + 2):
        result = outcome(client, stop_token_ids=[ord(text[offset])])
        assert result[:3] == (text[:offset], "stop", offset + 1)
        assert result == outcome(plain, stop_token_ids=[ord(text[offset])])
    accepted = sum(offset - offset // (K + 1) for offset in range(2 * K + 2))
    assert client.info().acceptance.accepted_tokens == accepted


def test_the_length_limit_is_exact(perfect, text):
    for limit in range(1, K + 4):
        assert outcome(perfect, max_tokens=limit)[:3] == (text[:limit], "length", limit)


def test_a_stop_string_inside_a_run_or_across_two_is_never_streamed(perfect, plain, text):
    for start in range(2 * K):
        result = outcome(perfect, stop=["?", text[start : start + 3]])
        assert result[:3] == (text[:start], "stop", start + 3)
        assert result == outcome(plain, stop=text[start : start + 3])


def test_the_beginning_of_a_stop_string_is_released_at_the_end(perfect, text):
    assert outcome(perfect, stop=text[6:8] + "?", max_tokens=8)[:2] == (text[:8], "length")


@pytest.mark.parametrize("places", [(2, 3, 4), (2, 4, 3), (3, 2, 4), (4, 2, 3), (3, 4, 2), (4, 3, 2)])
def test_the_earliest_of_three_reasons_in_one_run_wins(perfect, text, places):
    string, token, limit = places
    result = outcome(perfect, stop=text[string], stop_token_ids=[ord(text[token])], max_tokens=limit + 1)
    assert result[:3] == ((text[:3], "length", 3) if limit == 2 else (text[:2], "stop", 3))


def test_min_tokens_outlasts_eos_and_stop_strings(perfect, text):
    eager = {"logit_bias": {EOS: 100}, "max_tokens": 30}
    assert perfect.complete("Hi", **eager).token_ids == [EOS]
    assert perfect.complete("Hi", min_tokens=10, **eager).token_ids.index(EOS) == 10
    assert perfect.complete("Hi", ignore_eos=True, **eager).token_ids == [EOS] * 30
    assert outcome(perfect, stop=[text[2], text[12]], min_tokens=10)[0] == text[:12]


def test_every_eos_id_and_the_defaults_come_from_generation_config(cluster, plain, tmp_path):
    settings = {"eos_token_id": [EOS, 66], "temperature": 0.4, "top_k": 7, "max_new_tokens": 9}
    client = cluster.client(cluster.target(copy_model(TARGET, tmp_path, generation_config=settings), private=True))
    assert client.complete("Hi", logit_bias={66: 100}).token_ids == [66]
    expected = plain.complete("Hi", seed=3, temperature=0.4, top_k=7, max_tokens=9)
    assert client.complete("Hi", seed=3).token_ids == expected.token_ids
    # Zero is a value, and overrides the default.
    assert (
        client.complete("Hi", seed=3, top_k=0, temperature=1).token_ids
        == plain.complete("Hi", seed=3, max_tokens=9).token_ids
    )


def test_suppressed_tokens_stay_so_beside_a_requests_own_biases(cluster, plain, tmp_path):
    options = {"temperature": 0, "max_tokens": 1}
    (best,) = plain.complete("Hi", **options).token_ids
    model = copy_model(TARGET, tmp_path, generation_config={"suppress_tokens": [best, 10**6]})
    client = cluster.client(cluster.target(model, private=True))
    assert client.complete("Hi", logit_bias={(best + 1) % 256: -1}, **options).token_ids != [best]
    assert client.complete("Hi", logit_bias={best: 0}, **options).token_ids == [best]


def test_prompts_near_the_context_limit(cluster):
    target = cluster.target(max_model_len=48, max_num_seqs=1)
    client = cluster.client(target, cluster.drafter(), num_speculative_tokens=K)
    for length in range(48 - K - 2, 50):
        if length < 48:
            finish = client.complete([1] * length, max_tokens=99, ignore_eos=True).finish
            assert (finish.reason, finish.usage.completion_tokens) == ("length", 48 - length)
        else:
            with pytest.raises(InvalidRequestError, match=f"{length} tokens.*context of 48"):
                client.complete([1] * length)
    assert len(client.complete("Hi", max_tokens=3, ignore_eos=True).token_ids) == 3


def test_choice_i_of_n_uses_the_seed_plus_i(perfect, plain):
    chunks = list(perfect.generate("Hi", n=3, seed=10, max_tokens=12))
    for index in range(3):
        assert (
            Completion.join(chunks, index).token_ids == plain.complete("Hi", seed=10 + index, max_tokens=12).token_ids
        )
