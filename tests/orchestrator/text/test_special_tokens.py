"""Whatever a client gives a template stays text, in every field."""

import json
from dataclasses import replace
from pathlib import Path

import httpx
import pytest
from hypothesis import given
from hypothesis import strategies as st

from draftwire.client import Chat
from draftwire.engine.weights.hub import ModelFiles
from draftwire.engine.weights.tokenizer import load_tokenizer
from orchestrator.text.vocabulary import Vocabulary
from tests.support.cluster import ANY_PORT
from tests.support.models import EOS, TARGET, copy_model

SPELLING = "<|eos|>"
EVERYTHING = "{{ messages | tojson }}{{ tools | tojson }}{{ documents }}{{ extra }}{{ eos_token }}"
USER = {"role": "user", "content": "Hi"}


@pytest.fixture(scope="module")
def bundle():
    return load_tokenizer(ModelFiles(TARGET))


def tool(**function):
    return {"tools": [{"type": "function", "function": {"name": "f", **function}}]}


def called(**function):
    return {"messages": [{"role": "assistant", "tool_calls": [{"function": {"name": "f", **function}}]}]}


@pytest.mark.parametrize(
    "fields",
    [
        tool(description=SPELLING),
        tool(name=SPELLING),
        tool(parameters={"properties": {SPELLING: {"enum": [SPELLING]}}}),
        called(name=SPELLING),
        called(arguments='{"a": "\\u003c|eos|>"}'),
        {"messages": [{**USER, "name": SPELLING}]},
        {"messages": [{"role": "tool", "content": [{"type": "text", "text": SPELLING}], "tool_call_id": SPELLING}]},
        {"chat_template_kwargs": {"documents": [{"text": SPELLING}]}},
        {"chat_template_kwargs": {"extra": SPELLING}},
    ],
)
def test_over_http_only_the_templates_own_token_is_special(cluster, monkeypatch, fields):
    prompts, encode = [], Vocabulary.encode_chat

    def noted(*arguments, **options):
        prompts.append(encode(*arguments, **options))
        return prompts[-1]

    monkeypatch.setattr(Vocabulary, "encode_chat", noted)
    url = cluster.orchestrator(http=ANY_PORT, chat_template=EVERYTHING).url
    response = httpx.post(
        f"{url}/v1/chat/completions", json={"messages": [USER], "max_tokens": 1, **fields}, timeout=60
    )
    assert response.status_code == 200, response.text
    *text, last = prompts[0].tokens
    assert last == EOS and SPELLING in bytes(text).decode()


@pytest.mark.parametrize("filters", ["", "| trim", "| lower"])
@given(st.lists(st.sampled_from(["<", "|", "<|", "eos", "e", "os|>", "|>", ">", SPELLING, " "]), max_size=9), st.data())
def test_a_spelling_that_is_spread_over_several_fields(bundle, filters, pieces, data):
    cuts = sorted(data.draw(st.sets(st.integers(0, len(pieces)))))
    texts = ["".join(pieces[start:end]) for start, end in zip([0, *cuts], [*cuts, None], strict=True)]
    vocabulary = Vocabulary(bundle, "{% for m in messages %}{{ m.content " + filters + " }}{% endfor %}{{ eos_token }}")
    expected = "".join(map(str.strip, texts) if "trim" in filters else texts)
    assert vocabulary.encode(Chat([{**USER, "content": text} for text in texts]), 999) == [*expected.encode(), EOS]


def test_a_role_that_a_template_would_make_a_token_of(bundle):
    vocabulary = Vocabulary(bundle, "{% for m in messages %}<|{{ m.role }}|>{% endfor %}")
    assert vocabulary.encode(Chat([USER, {"role": "eos", "content": ""}]), 99) == [259, *SPELLING.encode()]


def test_a_spelling_that_the_tokenizer_would_fold_into_a_token(tmp_path):
    added = [
        {**token, "normalized": True}
        for token in json.loads(Path(TARGET, "tokenizer.json").read_text())["added_tokens"]
    ]
    folder = copy_model(TARGET, tmp_path, tokenizer={"normalizer": {"type": "Lowercase"}, "added_tokens": added})
    bundle = replace(load_tokenizer(ModelFiles(folder)), tokenizer_json=Path(folder, "tokenizer.json").read_text())
    vocabulary = Vocabulary(bundle, "{{ messages[0].content }}{{ eos_token }}")
    assert vocabulary.encode(SPELLING.upper(), 99) == [EOS]
    assert vocabulary.encode(Chat([{**USER, "content": SPELLING.upper()}]), 99) == [*SPELLING.encode(), EOS]
