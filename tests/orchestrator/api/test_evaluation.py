"""Scoring a prompt, and the routes for tokens."""

import math

import httpx
import pytest
import torch

from draftwire.client import Chat, Client
from draftwire.engine.runners.paged import PagedRunner
from draftwire.errors import InvalidRequestError
from tests.support.cluster import ANY_PORT
from tests.support.models import TARGET, reference_model

HELLO = [{"role": "user", "content": "Hello"}]


def post(server, route, **body):
    return httpx.post(server.url + route, json=body, timeout=60)


def test_a_prompt_tokens_logprob_has_the_bits_that_generating_it_reported(cluster, monkeypatch):
    client = cluster.client(drafter=cluster.drafter(), num_speculative_tokens=3)
    first = client.complete([7, 8, 9], seed=1, max_tokens=600, ignore_eos=True, logprobs=2)
    rows, run = [], PagedRunner.run
    monkeypatch.setattr(PagedRunner, "run", lambda self, each: rows.extend(s.outputs for s in each) or run(self, each))
    # All of it is in the prefix cache by now, and it is more than one message holds.
    scored = client.complete([7, 8, 9, *first.token_ids], max_tokens=0, prompt_logprobs=2)
    assert scored.prompt_logprobs[3:] == first.logprobs and math.isnan(scored.prompt_logprobs[0].chosen.logprob)
    assert (scored.token_ids, scored.finish.reason, scored.finish.usage.completion_tokens) == ([], "length", 0)
    assert max(rows) == 64  # the logits that are held at once


@pytest.mark.parametrize("runner", ["torch", "transformers"])
def test_other_runners_score_a_prompt_as_transformers_does(cluster, runner):
    tokens = list(range(40, 140))
    scored = cluster.client(cluster.target(runner=runner)).complete(tokens, max_tokens=1, prompt_logprobs=0)
    with torch.no_grad():
        expected = reference_model(TARGET)(torch.tensor([tokens])).logits[0, :-1].log_softmax(1)[range(99), tokens[1:]]
    assert [entry.chosen.logprob for entry in scored.prompt_logprobs[1:]] == pytest.approx(expected.tolist(), abs=1e-3)


def test_echo_as_an_evaluation_harness_sends_it(cluster):
    server, prompts = cluster.orchestrator(http=ANY_PORT), [list(b"Hello"), [72]]
    choices = post(server, "/v1/completions", prompt=prompts, echo=True, logprobs=1, max_tokens=1, seed=1).json()[
        "choices"
    ]
    for prompt, choice in zip(prompts, choices, strict=True):
        expected = Client(server.address).complete(prompt, max_tokens=1, seed=1, logprobs=1, prompt_logprobs=1)
        entries, logprobs = [*expected.prompt_logprobs[1:], *expected.logprobs], choice["logprobs"]
        assert choice["text"] == bytes(prompt).decode() + expected.text
        assert logprobs["token_logprobs"] == [None, *(entry.chosen.logprob for entry in entries)]
        assert [top and max(top.values()) for top in logprobs["top_logprobs"]] == [
            None,
            *(e.top[0].logprob for e in entries),
        ]
    alone = post(server, "/v1/completions", prompt="Hé", echo=True, max_tokens=0, stream=True).text
    assert '"text": "H\\u00e9"' in alone and '"finish_reason": "length"' in alone


def test_prompt_logprobs_and_ids_in_vllms_shape(cluster):
    server, fields = cluster.orchestrator(http=ANY_PORT), {"prompt_logprobs": 1, "return_token_ids": True}
    completion = post(server, "/v1/completions", prompt="Hi", max_tokens=0, **fields).json()["choices"][0]
    none, scores = completion["prompt_logprobs"]
    assert (completion["prompt_token_ids"], completion["text"], none) == ([72, 105], "", None)
    assert scores["105"]["decoded_token"] == "i" and 1 in [each["rank"] for each in scores.values()]
    chat = post(server, "/v1/chat/completions", messages=HELLO, max_tokens=2, **fields).json()
    assert chat["prompt_token_ids"] == [256, 259, *b"Hello", 257, 260] and len(chat["prompt_logprobs"]) == 9
    with pytest.raises(InvalidRequestError, match="more than 524288 log-probabilities"):
        next(Client(server.address).generate([1] * 2000, prompt_logprobs=20, n=20))


def test_tokenize_and_detokenize(cluster):
    server = cluster.orchestrator(http=ANY_PORT)
    assert post(server, "/tokenize", prompt="Hé", return_token_strs=True).json() == {
        "count": 3,
        "max_model_len": 2048,
        "tokens": [72, 195, 169],
        "token_strs": ["H", "Ã", "©"],
    }
    tokens = post(server, "/tokenize", messages=HELLO).json()["tokens"]
    assert tokens == Client(server.address).complete(Chat(HELLO), max_tokens=0, echo=True).prompt_token_ids
    assert post(server, "/detokenize", tokens=tokens).json() == {"prompt": "<|bos|><|user|>Hello<|eos|><|assistant|>"}
    assert post(server, "/tokenize", prompt="x" * 5000).json()["count"] == 5000  # more than the context
    assert "outside the vocabulary" in post(server, "/detokenize", tokens=[-1]).text
    assert "either prompt or messages" in post(server, "/tokenize").text
