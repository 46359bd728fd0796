"""bad_words and allowed_token_ids."""

import json

import httpx
import pytest

from draftwire.client import Client
from draftwire.errors import InvalidRequestError
from tests.support.cluster import ANY_PORT
from tests.support.commands import invoke

LETTERS = {"seed": 3, "temperature": 2, "max_tokens": 60, "allowed_token_ids": list(b"abc ")}
WORDS = ["aa", " cb", "bab"]
TREE = "[[0], [1], [2], [0, 0], [0, 1], [1, 0], [0, 0, 0]]"


def test_the_output_has_only_allowed_tokens_and_no_bad_word(cluster):
    client = cluster.client()
    free, held = (client.complete("Hi", **LETTERS, bad_words=words).text for words in ([], WORDS))
    assert set(free) == set(held) == set("abc ")
    assert any(word.strip() in free for word in WORDS) and not any(word.strip() in held for word in WORDS)


def test_no_drafter_changes_the_output_and_a_draft_model_obeys_too(cluster):
    plain = cluster.client().complete("Hi", **LETTERS, bad_words=WORDS)
    defiant = cluster.scripted(lambda tokens, budget: list(b"aaa"))
    for drafter in (defiant, cluster.drafter("suffix"), cluster.drafter()):
        for flags in ({"speculative_token_tree": TREE}, {"num_speculative_tokens": 3}):
            drafted = cluster.client(drafter=drafter, **flags).complete("Hi", **LETTERS, bad_words=WORDS)
            assert drafted.token_ids == plain.token_ids
    assert drafted.finish.acceptance.accepted_tokens == drafted.finish.acceptance.draft_tokens > 0


def test_they_narrow_a_grammar(cluster):
    options = {"regex": "[a-d]{9}", "allowed_token_ids": list(b"abz"), "bad_words": ["aa", "bb"], "max_tokens": 9}
    assert cluster.client().complete("Hi", **options).text in ("ababababa", "babababab")


def test_http_and_batch_take_them(cluster, tmp_path):
    server, body = cluster.orchestrator(http=ANY_PORT), {"prompt": "Hi", "bad_words": WORDS, **LETTERS}
    expected = Client(server.address).complete(**body).text
    assert httpx.post(f"{server.url}/v1/completions", json=body, timeout=60).json()["choices"][0]["text"] == expected
    (tmp_path / "in").write_text(json.dumps({"custom_id": 1, "url": "/v1/completions", "body": body}))
    invoke("batch", tmp_path / "in", tmp_path / "out", "--server", server.address)
    assert json.loads((tmp_path / "out").read_text())["response"]["body"]["choices"][0]["text"] == expected


def test_what_cannot_be_obeyed_is_refused_by_name(cluster):
    server = cluster.orchestrator(http=ANY_PORT)
    for fields, cause in [
        ({"allowed_token_ids": []}, "allowed_token_ids"),
        ({"allowed_token_ids": [1, 999]}, "999 in allowed_token_ids"),
        ({"bad_words": [""]}, "each of bad_words"),
        ({"bad_words": ["a"] * 1025}, "the limit is 1024"),
        ({"bad_words": [f"{index:099}" for index in range(99)]}, "the limit is 16384"),
        ({"allowed_token_ids": [97], "bad_words": ["aa"]}, "leave no token"),
    ]:
        with pytest.raises(InvalidRequestError, match=cause):
            Client(server.address).complete("Hi", **fields)
        reply = httpx.post(f"{server.url}/v1/completions", json={"prompt": "Hi", **fields}, timeout=60)
        assert reply.status_code == 400 and cause in reply.text
