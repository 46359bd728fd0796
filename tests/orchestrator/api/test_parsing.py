"""Any body at all is either refused by name, or opens choices that can be sent to a target."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from draftwire.chat.forms import Parsers
from draftwire.engine.weights.hub import ModelFiles
from draftwire.engine.weights.tokenizer import load_tokenizer
from draftwire.errors import InvalidRequestError
from draftwire.info import ModelInfo
from draftwire.wire.common import decode_opening, encode_opening
from orchestrator.api.anthropic.messages_request import MessagesBody
from orchestrator.api.bodies import parse_body
from orchestrator.api.openai.messages import chat_request
from orchestrator.api.openai.responses_request import ResponsesBody
from orchestrator.api.openai.schemas import ChatBody, CompletionBody
from orchestrator.openings import open_choices
from orchestrator.text.vocabulary import Vocabulary
from tests.support.json_values import json_values, scalars
from tests.support.models import TARGET, VOCAB

COMMON = {
    "n": 2,
    "max_tokens": 9,
    "stop": ["a"],
    "seed": 1,
    "temperature": 0.5,
    "top_k": 3,
    "stop_token_ids": [1],
    "logit_bias": {"1": 2},
    "allowed_token_ids": [1],
    "bad_words": ["b"],
    "response_format": {"type": "json_schema", "json_schema": {"schema": {"$defs": {"a": {}}, "$ref": "#/$defs/a"}}},
}
CALL = {"id": "1", "function": {"name": "f", "arguments": "{}"}}
TOOL = {"type": "function", "function": {"name": "f", "parameters": {"properties": {"a": {"$ref": "#"}}}}}
USE = {"type": "tool_use", "id": "1", "name": "f", "input": {"a": 1}}
NAMESPACE = {"type": "namespace", "name": "n", "tools": [{"type": "custom", "name": "c", "format": {"type": "text"}}]}
DOCUMENT = {"type": "document", "title": "T", "source": {"type": "text", "data": "Text"}}
REFERENCE = {"type": "tool_reference", "tool_name": "f"}
BODIES = {
    CompletionBody: {**COMMON, "prompt": [[1, 2], [3]], "logprobs": 2},
    ChatBody: {
        **COMMON,
        "messages": [
            {"role": "user", "content": [{"type": "text", "text": "Hi"}]},
            {"role": "assistant", "tool_calls": [CALL]},
        ],
        "response_format": None,
        "tools": [TOOL],
        "tool_choice": TOOL,
        "chat_template_kwargs": {"a": 1},
        "prediction": {"type": "content", "content": [{"type": "text", "text": "a"}]},
    },
    ResponsesBody: {
        "input": [
            {"role": "user", "content": [{"type": "input_text", "text": "Hi"}]},
            {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm"}]},
            {"type": "function_call", "call_id": "1", "name": "f", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "1", "output": "done"},
            {"type": "custom_tool_call", "call_id": "2", "namespace": "n", "name": "c", "input": "text"},
            {"type": "tool_search_call", "call_id": "3", "arguments": {}},
            {"type": "tool_search_output", "call_id": "3", "tools": [NAMESPACE]},
        ],
        "tools": [{"type": "function", **TOOL["function"]}, NAMESPACE, {"type": "web_search"}],
        "tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": [{"type": "function", "name": "f"}]},
        "text": {"format": {"type": "json_schema", "schema": {}}},
    },
    MessagesBody: {
        "system": [{"type": "text", "text": "Be brief"}],
        "messages": [
            {"role": "assistant", "content": [{"type": "thinking", "thinking": "Hm"}, USE]},
            {
                "role": "user",
                "content": [{"type": "tool_result", "tool_use_id": "1", "content": [REFERENCE]}, DOCUMENT],
            },
            {"role": "system", "content": [{"type": "tool_addition", "tool": {"type": "tool_reference", "name": "f"}}]},
        ],
        "tools": [{"name": "f", "input_schema": {"properties": {"a": {"enum": ["b"]}}, "required": ["a"]}}],
        "tool_choice": {"type": "any"},
    },
}


@pytest.fixture(scope="module")
def open_body():
    template = "{% for message in messages %}{{ message.content }}{% endfor %}"  # which leaves us the most to do
    vocabulary = Vocabulary(load_tokenizer(ModelFiles(TARGET)), template, Parsers("qwen3", "qwen3_coder"))

    def open_body(kind, data):
        body = parse_body(kind, data)
        if kind is CompletionBody:
            requests = body.requests()
        else:
            requests = [chat_request(body) if kind is ChatBody else body.as_request()]
        return open_choices(requests, "", vocabulary, ModelInfo(vocab_size=VOCAB, max_model_len=2048))

    return open_body


def mutated(value, draw):
    """With one value, at any depth, replaced."""
    keys = list(value) if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    if not keys or not draw(st.integers(0, 7)):
        return draw(scalars | json_values)
    key, copy = draw(st.sampled_from(keys)), value.copy()
    copy[key] = mutated(value[key], draw)
    return copy


@pytest.mark.parametrize("kind", BODIES)
@settings(max_examples=400)
@given(data=st.data())
def test_a_body_with_one_thing_changed(open_body, kind, data):
    assert open_body(kind, json.dumps(BODIES[kind]).encode())
    try:
        choices = open_body(kind, json.dumps(mutated(BODIES[kind], data.draw)).encode())
    except InvalidRequestError as error:
        assert 0 < len(str(error).encode()) < 1000
        return
    for choice in choices:
        assert decode_opening(encode_opening(choice.opening())) == choice.opening()


@pytest.mark.parametrize("kind", BODIES)
@given(data=st.binary())
def test_bytes_that_are_no_body(open_body, kind, data):
    with pytest.raises(InvalidRequestError):
        open_body(kind, data)
