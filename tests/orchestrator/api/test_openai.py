"""The HTTP API, through the official client."""

import json
import socket

import httpx
import openai
import pytest

from draftwire.client import Chat, Client
from tests.support.cluster import eventually, is_empty, read_trace, target_load
from tests.support.metrics import metric
from tests.support.ports import free_address

HELLO = [{"role": "user", "content": "Hello"}]
SHORT = {"model": "tiny", "seed": 4, "max_tokens": 20}
SCHEMA = {
    "type": "object",
    "properties": {"city": {"$ref": "#/$defs/city"}, "days": {"type": "integer", "minimum": 1, "maximum": 9}},
    "required": ["city", "days"],
    "additionalProperties": False,
    "$defs": {"city": {"enum": ["Oslo", "Zürich"]}},
}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": SCHEMA}},
    {"type": "function", "function": {"name": "time"}},
]


@pytest.fixture
def server(cluster):
    return cluster.orchestrator(
        drafter=cluster.drafter(), http="127.0.0.1:0", served_model_name="tiny", num_speculative_tokens=3
    )


def connect(server):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0)


@pytest.fixture
def api(server):
    with connect(server) as client:
        yield client


def test_chat_whole_and_streamed(server, api):
    expected = Client(server.address).complete(Chat(HELLO), seed=4, max_tokens=20)
    whole = api.chat.completions.create(messages=HELLO, user="someone", **SHORT)
    assert (whole.choices[0].message.role, whole.choices[0].message.content) == ("assistant", expected.text)
    assert (whole.model, whole.choices[0].finish_reason, whole.usage.total_tokens) == ("tiny", "length", 29)

    parts = [{"role": "user", "content": [{"type": "text", "text": "Hello"}]}]
    *chunks, last = api.chat.completions.create(
        messages=parts,
        model="tiny",
        seed=4,
        max_completion_tokens=20,
        stream=True,
        stream_options={"include_usage": True},
    )
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == expected.text
    assert [chunk.choices[0].delta.role for chunk in chunks[:2]] == ["assistant", None]
    assert [chunk.choices[0].finish_reason for chunk in chunks[-2:]] == [None, "length"]
    assert (last.choices, last.usage) == ([], whole.usage)


def test_completions_whole_and_streamed_with_vllms_extensions(server, api):
    extensions = {"top_k": 9, "min_p": 0.01, "repetition_penalty": 1.1, "min_tokens": 2, "ignore_eos": True}
    expected = Client(server.address).complete([1] * 40, seed=4, max_tokens=20, logit_bias={65: 2}, **extensions)
    request = {
        "prompt": [1] * 40,
        "logit_bias": {"65": 2},
        "extra_body": {**extensions, "return_token_ids": True},
        **SHORT,
    }
    whole = api.completions.create(**request)
    assert (whole.choices[0].text, whole.choices[0].token_ids) == (expected.text, expected.token_ids)
    assert whole.usage.prompt_tokens_details.cached_tokens == 32
    assert [
        token for chunk in api.completions.create(**request, stream=True) for token in chunk.choices[0].token_ids
    ] == expected.token_ids


def test_usage_can_come_with_every_chunk(api):
    options = {"include_usage": True, "continuous_usage_stats": True}
    chunks = api.completions.create(
        model="tiny", prompt="Hi", seed=4, max_tokens=9, stream=True, stream_options=options
    )
    assert [(chunk.usage.prompt_tokens, chunk.usage.completion_tokens) for chunk in chunks] == [
        (2, n) for n in (1, 5, 9, 9)
    ]


def test_several_prompts_and_choices(server, api):
    reply = api.completions.create(prompt=["a", "bc"], n=2, **SHORT)
    expected = [
        Client(server.address).complete(prompt, seed=seed, max_tokens=20).text
        for prompt in ("a", "bc")
        for seed in (4, 5)
    ]
    assert [(choice.index, choice.text) for choice in reply.choices] == list(enumerate(expected))
    assert reply.usage.prompt_tokens == 3


def test_logprobs_in_both_shapes(server, api):
    expected = Client(server.address).complete(Chat(HELLO), seed=4, max_tokens=20, logprobs=2).logprobs
    content = (
        api.chat.completions.create(messages=HELLO, logprobs=True, top_logprobs=2, **SHORT).choices[0].logprobs.content
    )
    assert [(bytes(e.bytes), e.logprob, len(e.top_logprobs)) for e in content] == [
        (e.chosen.text, e.chosen.logprob, 2) for e in expected
    ]
    old = api.completions.create(prompt=[256, 259, *b"Hello", 257, 260], logprobs=0, **SHORT).choices[0].logprobs
    assert old.token_logprobs == [entry.chosen.logprob for entry in expected]
    assert len(old.tokens) == len(old.top_logprobs) == len(old.text_offset) == 20


def test_json_follows_its_schema_with_speculation_on(cluster, server, api):
    format = {"type": "json_schema", "json_schema": {"name": "trip", "schema": SCHEMA, "strict": True}}
    for seed in range(4):
        text = (
            api.chat.completions.create(model="tiny", messages=HELLO, seed=seed, response_format=format)
            .choices[0]
            .message.content
        )
        assert json.loads(text)["city"] in ("Oslo", "Zürich") and 1 <= json.loads(text)["days"] <= 9
        assert text == cluster.client().complete(Chat(HELLO), seed=seed, json_schema=json.dumps(SCHEMA)).text
    assert metric(server.url, "spec_decode_num_drafts_total") > 0
    closing = {"logit_bias": {"34": 6, "125": 4}, "response_format": {"type": "json_object"}}
    reply = api.chat.completions.create(model="tiny", messages=HELLO, seed=1, **closing)
    assert isinstance(json.loads(reply.choices[0].message.content), dict)


def test_a_forced_tool_call_whole_and_streamed(api):
    request = {
        "model": "tiny",
        "seed": 1,
        "messages": HELLO,
        "tools": TOOLS,
        "tool_choice": {"type": "function", "function": {"name": "weather"}},
    }
    choice = api.chat.completions.create(**request).choices[0]
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content, call.function.name) == ("tool_calls", None, "weather")
    assert json.loads(call.function.arguments).keys() == {"city", "days"}

    chunks = [chunk.choices[0] for chunk in api.chat.completions.create(**request, stream=True)]
    streamed = [call for chunk in chunks for call in chunk.delta.tool_calls or ()]
    assert {each.index for each in streamed} == {0} and chunks[-1].finish_reason == "tool_calls"
    assert "".join(each.function.arguments for each in streamed) == call.function.arguments
    assert not any(chunk.delta.content for chunk in chunks)

    required = (
        api.chat.completions.create(**{**request, "tool_choice": "required", "max_tokens": 150}).choices[0].message
    )
    assert required.tool_calls and {call.function.name for call in required.tool_calls} <= {"weather", "time"}


def test_tools_tool_messages_and_kwargs_reach_the_template(cluster):
    seen = "tools[0].function.name, messages[1].tool_calls[0].function.arguments.days, messages[2].content, mood"
    template = "{{ raise_exception([" + seen + "] | join(' ')) }}"
    call = {"id": "1", "type": "function", "function": {"name": "weather", "arguments": '{"days": 3}'}}
    messages = [
        *HELLO,
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": "rain"},
    ]
    with (
        connect(cluster.orchestrator(http="127.0.0.1:0", chat_template=template)) as api,
        pytest.raises(openai.BadRequestError, match="weather 3 rain calm"),
    ):
        api.chat.completions.create(
            model="", messages=messages, tools=TOOLS, extra_body={"chat_template_kwargs": {"mood": "calm"}}
        )


@pytest.mark.parametrize(
    ("body", "status", "cause"),
    [
        ({"model": "other"}, 404, "other does not exist"),
        ({"web_search_options": {}}, 400, "web_search_options is not supported"),
        ({"best_of": 3}, 400, "best_of is not supported"),
        ({"stream_options": {"colour": 1}}, 400, "stream_options.colour is not supported"),
        ({"temperature": "hot"}, 400, "temperature"),
        ({"temperature": float("nan")}, 400, "temperature"),
        ({"top_k": -2}, 400, "top_k"),
        ({"max_tokens": 0, "stream": True}, 400, "max_tokens"),
        ({"n": 0}, 400, "n must be"),
        ({"logit_bias": {"x": 1}}, 400, "logit_bias"),
        ({"stop_token_ids": [-1]}, 400, "stop_token_ids"),
        ({"messages": []}, 400, "empty"),
        ({"messages": [{"role": "king", "content": ""}]}, 400, "messages.0.role"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, 400, "image_url needs its URL"),
        ({"messages": [{"role": "user", "content": "\ud800"}]}, 400, "UTF-8"),
        ({"messages": [{"role": "user", "content": "x" * (4 << 20)}]}, 413, "larger than"),
        ({"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "x"}}}, 400, "not among"),
        ({"tools": [{"type": "custom", "custom": {}}]}, 400, "tools.0.type"),
        ({"guided_choice": []}, 400, "choices is empty"),
        ({"guided_regex": "a", "response_format": {"type": "json_object"}}, 400, "only one of"),
        ({"guided_regex": "("}, 400, "the regex cannot be followed"),
        ({"grammar": "root ::= missing"}, 400, "the grammar cannot be followed"),
        ({"suffix": "x"}, 400, "suffix is not supported"),
        ({"prompt_logprobs": 21}, 400, "prompt_logprobs must be"),
        ({"truncate_prompt_tokens": 0}, 400, "truncate_prompt_tokens"),
        ({"tool_choice": "required"}, 400, "no tools"),
        (
            {"stream": True, "response_format": {"type": "json_schema", "json_schema": {"schema": {"type": 5}}}},
            400,
            "schema",
        ),
    ],
)
def test_errors_have_openais_shape_and_name_the_cause(server, body, status, cause):
    response = httpx.post(
        f"{server.url}/v1/chat/completions", content=json.dumps({"messages": HELLO, **body}), timeout=60
    )
    assert response.status_code == status
    assert response.json()["error"].keys() == {"message", "type", "param", "code"}
    assert cause in response.json()["error"]["message"]


def test_models_health_and_a_body_with_no_model_or_no_json(server, api):
    assert [model.id for model in api.models.list()] == [api.models.retrieve("tiny").id] == ["tiny"]
    assert httpx.get(f"{server.url}/health", timeout=60).status_code == 200
    reply = httpx.post(
        f"{server.url}/v1/completions",
        json={"prompt": "Hi", "ignore_eos": True, "echo": False, "stop": None},
        timeout=60,
    )
    assert reply.json()["usage"]["completion_tokens"] == 16
    for content in (b"{", b"[]", b"\xff", b"[" * 100_000):
        assert httpx.post(f"{server.url}/v1/completions", content=content, timeout=60).status_code == 400


@pytest.mark.parametrize("stream", [False, True])
def test_a_disconnect_cancels_the_request(cluster, tmp_path, stream):
    target = cluster.target(private=True)
    server = cluster.orchestrator(target, http="127.0.0.1:0", trace=str(tmp_path / "trace"))
    body = json.dumps({"prompt": "Hi", "max_tokens": 2000, "ignore_eos": True, "stream": stream})
    with socket.create_connection(("127.0.0.1", httpx.URL(server.url).port)) as connection:
        connection.sendall(
            f"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()
        )
        eventually(lambda: (tmp_path / "trace").stat().st_size)
    eventually(lambda: is_empty(target_load(target)))
    assert len(read_trace(tmp_path / "trace")) < 2000


def test_metrics_of_all_three_programs(cluster):
    addresses = free_address(), free_address()
    target, drafter = (
        cluster.target(private=True, metrics_listen=addresses[0]),
        cluster.drafter(private=True, metrics_listen=addresses[1]),
    )
    server = cluster.orchestrator(target, drafter, http="127.0.0.1:0", num_speculative_tokens=3)
    Client(server.address).complete("Hi", max_tokens=11, ignore_eos=True)
    expected = {
        "spec_decode_num_drafts_total": 3,
        "spec_decode_num_draft_tokens_total": 7,
        "spec_decode_num_accepted_tokens_total": 7,
        "generation_tokens_total": 11,
        "time_to_first_token_seconds_count": 1,
        "inter_token_latency_seconds_count": 10,
        "spec_decode_network_time_seconds_count": 4,
        "num_requests_running": 0,
    }
    assert {name: metric(server.url, name) for name in expected} == expected
    assert [metric(server.url, "spec_decode_num_accepted_tokens_per_pos_total", position=p) for p in "012"] == [3, 2, 2]
    assert [metric(f"http://{address}", "round_time_seconds_count") for address in addresses] == [4, 3]
    assert [metric(f"http://{address}", "tree_nodes_total") for address in addresses] == [7, 7]
