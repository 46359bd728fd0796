"""A model that thinks and calls tools, through gRPC and each dialect's official client."""

import json

import anthropic
import httpx
import openai
import pytest
from pydantic import BaseModel

from draftwire.client import Chat, Client, Tool
from orchestrator.api.anthropic.messages_request import MessagesBody
from tests.support.cluster import ANY_PORT
from tests.support.scripted_model import cue, make_scripted_model
from tests.support.templates import TEMPLATES, THINKING_OPENED

SCRIPTS = {
    "calls": [
        *("<think>", "\nI could use ", "<tool_call>", " here.\n", "</think>", "\n\nLooking", " it up.\n"),
        *(
            "<tool_call>",
            '\n{"name": "weather", "argu',
            'ments": {"zip": "0',
            '07", "days": ',
            '"3"}}\n',
            "</tool_call>",
        ),
        *("\n", "<tool_call>", '\n{"name": "time", "arguments": {}}\n', "</tool_call>"),
    ],
    "no need": [
        *("<think>", "maybe", "<tool_call>", '{"name": "time", "arguments": {}}', "</tool_call>", "</think>"),
        *("No need", ". Bye"),
    ],
    "opened": ["Still thinking", "</think>", "\n\nDone."],
    "one call": ["<tool_call>", "\n"],
    "channels": [
        *("<|channel|>", "analysis", "<|message|>", "Pondering.", "<|end|>", "<|start|>", "assistant"),
        *("<|channel|>", "final", "<|message|>", "Sunny."),
    ],
    "codex": [
        *(
            "<tool_call>",
            '{"name": "apply_patch", "arguments": {"input": "*** Be',
            'gin\\n+\\"é',
            '\\""}}',
            "</tool_call>",
        ),
        *("\n", "<tool_call>", '{"name": "clock__time", "arguments": {}}', "</tool_call>"),
        *("\n", "<tool_call>", '{"name": "tool_search", "arguments": {"query": "rain"}}', "</tool_call>"),
    ],
    "special": ["before", "<|end|>", "after"],
}
THOUGHT, TEXT = "I could use <tool_call> here.", "Looking it up."
CALLS = [("weather", {"zip": "007", "days": 3}), ("time", {})]
SCHEMA = {
    "type": "object",
    "properties": {"zip": {"type": "string", "enum": ["007"]}, "days": {"type": "integer", "enum": [3]}},
    "required": ["zip", "days"],
    "additionalProperties": False,
}
FUNCTIONS = [{"name": "weather", "parameters": SCHEMA}, {"name": "time", "parameters": {"type": "object"}}]
CHAT_TOOLS = [{"type": "function", "function": function} for function in FUNCTIONS]
RESPONSES_TOOLS = [{"type": "function", **function} for function in FUNCTIONS]
ANTHROPIC_TOOLS = [{"name": function["name"], "input_schema": function["parameters"]} for function in FUNCTIONS]
KEY = "sesame"


class Verdict(BaseModel):
    sure: bool


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_scripted_model(tmp_path_factory.mktemp("scripted"), SCRIPTS)


@pytest.fixture
def serve(cluster, model):
    def serve(template=TEMPLATES["hermes"], depth=3, **flags):
        flags |= {"http": ANY_PORT, "api_key": KEY, "chat_template": template, "num_speculative_tokens": depth}
        return cluster.orchestrator(cluster.target(model), cluster.drafter(model), served_model_name="m", **flags)

    return serve


def open_ai(server):
    # Strict validation holds each reply to the package's own types.
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key=KEY, max_retries=0, _strict_response_validation=True)


def claude(server, key=KEY):
    return anthropic.Anthropic(base_url=server.url, api_key=key, max_retries=0, _strict_response_validation=True)


def asking(script):
    return [{"role": "user", "content": cue(script)}]


def chat(server, script, **fields):
    return open_ai(server).chat.completions.create(model="m", messages=asking(script), temperature=0, **fields)


def summary(message):
    calls = [(call.function.name, json.loads(call.function.arguments)) for call in message.tool_calls or ()]
    return getattr(message, "reasoning", None), message.content, calls


@pytest.mark.parametrize("depth", [0, 2, 5, 30])
def test_grpc_and_chat_agree_streamed_and_whole_wherever_a_round_ends(serve, depth):
    server = serve(depth=depth)
    tools = [Tool(**function) for function in FUNCTIONS]
    result = Client(server.address, api_key=KEY).complete(Chat(asking("calls"), tools=tools), temperature=0)
    assert (result.reasoning, result.text, [(c.name, json.loads(c.arguments)) for c in result.calls]) == (
        THOUGHT,
        TEXT,
        CALLS,
    )

    whole = chat(server, "calls", tools=CHAT_TOOLS)
    assert (summary(whole.choices[0].message), whole.choices[0].finish_reason) == ((THOUGHT, TEXT, CALLS), "tool_calls")
    assert whole.usage.completion_tokens_details.reasoning_tokens == 5

    request = {"model": "m", "messages": asking("calls"), "tools": CHAT_TOOLS, "temperature": 0}
    with open_ai(server).chat.completions.stream(**request) as stream:
        done = [(e.name, json.loads(e.arguments)) for e in stream if e.type == "tool_calls.function.arguments.done"]
        assert summary(stream.get_final_completion().choices[0].message) == (THOUGHT, TEXT, done) and done == CALLS


def test_a_call_that_was_only_thought_about_is_no_call(serve):
    choice = chat(serve(), "no need", tools=CHAT_TOOLS).choices[0]
    thought = 'maybe<tool_call>{"name": "time", "arguments": {}}</tool_call>'
    assert (summary(choice.message), choice.finish_reason) == ((thought, "No need. Bye", []), "stop")


def test_thinking_that_the_prompt_opens_and_channels(serve):
    assert summary(chat(serve(THINKING_OPENED), "opened").choices[0].message) == ("Still thinking", "Done.", [])
    assert summary(chat(serve(TEMPLATES["gpt-oss"]), "channels").choices[0].message) == ("Pondering.", "Sunny.", [])
    assert chat(serve(reasoning_parser="none"), "opened").choices[0].message.content == "Still thinking\n\nDone."


def test_a_schema_or_a_forced_call_holds_the_answer_and_not_the_thinking(serve):
    server = serve()
    request = {"model": "m", "messages": asking("calls"), "temperature": 0}
    parsed = open_ai(server).chat.completions.parse(**request, response_format=Verdict).choices[0].message
    assert parsed.reasoning.startswith("I could use") and isinstance(parsed.parsed, Verdict)
    forced = chat(server, "calls", tools=CHAT_TOOLS, tool_choice=CHAT_TOOLS[0] | {"function": {"name": "weather"}})
    assert summary(forced.choices[0].message) == (THOUGHT, None, CALLS[:1])
    chosen = chat(serve(THINKING_OPENED), "opened", extra_body={"guided_choice": ["yes"]}).choices[0].message
    assert summary(chosen) == ("Still thinking", "yes", [])


def test_automatic_tools_with_a_schema_give_a_call_or_an_answer(serve):
    server, format = serve(), {"type": "json_schema", "json_schema": {"name": "it", "schema": SCHEMA}}
    fields = {"tools": CHAT_TOOLS[:1], "response_format": format, "parallel_tool_calls": False}
    assert summary(chat(server, "one call", **fields).choices[0].message) == (None, None, CALLS[:1])
    answer = chat(server, "one call", **fields, logit_bias={ord("{"): 100}).choices[0].message
    assert (json.loads(answer.content), answer.tool_calls) == (CALLS[0][1], None)


def test_a_forced_call_that_is_cut_off_is_a_partial_call(serve):
    server, fields = serve(), {"tools": CHAT_TOOLS[:1], "tool_choice": "required", "parallel_tool_calls": False}
    fields["logit_bias"] = dict.fromkeys(b" \n", -100)
    length = chat(server, "one call", **fields).usage.completion_tokens
    stumps = []
    for max_tokens in (4, length * 3 // 4):
        choice = chat(server, "one call", **fields, max_tokens=max_tokens).choices[0]
        (call,) = choice.message.tool_calls
        assert (choice.finish_reason, choice.message.content, call.function.name) == ("length", None, "weather")
        stumps.append(call.function.arguments)
    assert stumps[0] == "" and stumps[1] and '{"zip": "007", "days": 3'.startswith(stumps[1])


def test_special_tokens_in_the_text_and_in_a_stop_string(serve):
    server = serve()

    def text(**fields):
        return chat(server, "special", extra_body=fields).choices[0].message.content

    assert (text(), text(skip_special_tokens=False)) == ("beforeafter", "before<|end|>after")
    assert (text(stop="<|end|>"), text(stop="e<|end|>a"), text(stop="<|end|>x")) == ("before", "befor", "beforeafter")
    assert text(stop="ft", include_stop_str_in_output=True) == "beforeaft"


def test_responses_whole_and_streamed_and_the_next_turn(serve):
    server = serve(depth=1)
    api, request = open_ai(server), {"model": "m", "input": cue("calls"), "tools": RESPONSES_TOOLS, "temperature": 0}
    whole = api.responses.create(**request, store=False, include=["reasoning.encrypted_content"], metadata={"a": "b"})
    with api.responses.stream(**request) as stream:
        events, streamed = list(stream), stream.get_final_response()
    for response in (whole, streamed):
        thought, _, *calls = response.output
        assert (response.status, thought.content[0].text, response.output_text) == ("completed", THOUGHT, TEXT)
        assert [(call.name, json.loads(call.arguments)) for call in calls] == CALLS
        assert response.usage.output_tokens_details.reasoning_tokens == 5
    assert [event.sequence_number for event in events] == list(range(len(events)))
    deltas = [event.delta for event in events if event.type == "response.function_call_arguments.delta"]
    assert len(deltas) > 2 and "".join(deltas) == '{"zip": "007", "days": 3}{}'

    results = [{"type": "function_call_output", "call_id": call.call_id, "output": "rain"} for call in calls]
    history = [*asking("calls"), *streamed.output, *results, *asking("no need")]
    second = api.responses.create(**request | {"input": history}, instructions="Be brief.")
    as_chat = [{"role": "system", "content": "Be brief."}, *chat_history(server), *asking("no need")]
    assert (second.output_text, second.usage.input_tokens) == ("No need. Bye", count(server, as_chat))


def chat_history(server):
    turn = chat(server, "calls", tools=CHAT_TOOLS).choices[0].message.model_dump()
    results = [{"role": "tool", "tool_call_id": call["id"], "content": "rain"} for call in turn["tool_calls"]]
    return [*asking("calls"), turn, *results]


def count(server, messages):
    body = {"messages": messages, "tools": CHAT_TOOLS}
    return httpx.post(f"{server.url}/tokenize", json=body, headers={"x-api-key": KEY}, timeout=60).json()["count"]


def test_responses_with_a_format_a_limit_or_a_state(serve):
    api, request = open_ai(serve()), {"model": "m", "input": cue("no need"), "temperature": 0}
    assert isinstance(api.responses.parse(**request, text_format=Verdict).output_parsed, Verdict)
    *_, last = api.responses.create(**request, max_output_tokens=2, stream=True)
    assert (last.type, last.response.incomplete_details.reason) == ("response.incomplete", "max_output_tokens")
    with pytest.raises(openai.BadRequestError, match="stores nothing") as caught:
        api.responses.create(**request, previous_response_id="resp_1")
    assert caught.value.param == "previous_response_id"


def test_each_type_of_codexs_tools_is_called_in_its_own_shape(serve):
    api = open_ai(serve(depth=0))
    tools = [
        {"type": "custom", "name": "apply_patch"},
        {"type": "namespace", "name": "clock", "description": "Clocks.", "tools": RESPONSES_TOOLS[1:]},
        {"type": "tool_search", "execution": "client"},
        {"type": "web_search"},
    ]
    request = {"model": "m", "input": cue("codex"), "tools": tools}
    whole = api.responses.create(**request, temperature=0, store=True)
    with api.responses.stream(**request, temperature=0) as stream:
        deltas = [event.delta for event in stream if event.type == "response.custom_tool_call_input.delta"]
        streamed = stream.get_final_response()
    for response in (whole, streamed):
        patch, time, search = response.output
        assert (patch.type, patch.name, patch.input) == ("custom_tool_call", "apply_patch", '*** Begin\n+"é"')
        assert (time.type, time.namespace, time.name) == ("function_call", "clock", "time")
        assert (search.type, search.arguments) == ("tool_search_call", {"query": "rain"})
    assert len(deltas) > 1 and "".join(deltas) == patch.input
    assert (whole.store, [tool.type for tool in whole.tools]) == (False, ["custom", "namespace", "tool_search"])
    assert api.responses.input_tokens.count(**request).input_tokens == whole.usage.input_tokens


def test_omitted_thinking_is_not_shown_and_still_reaches_the_next_turn(serve):
    api = claude(serve())
    request = {"model": "m", "messages": asking("no need"), "max_tokens": 99, "extra_body": {"temperature": 0}}
    request["thinking"] = {"type": "adaptive", "display": "omitted"}
    with api.messages.stream(**request) as stream:
        streamed = stream.get_final_message()
    for message in (api.messages.create(**request), streamed):
        assert (message.content[0].thinking, message.content[1].text) == ("", "No need. Bye")
        turn = {"role": "assistant", "content": [block.to_dict() for block in message.content]}
        assert MessagesBody(messages=[turn]).as_request().prompt.messages[0]["reasoning"].startswith("maybe")


def test_both_packages_list_the_models(serve):
    server = serve()
    assert [(model.id, model.max_input_tokens) for model in claude(server).models.list()] == [("m", 4096)]
    assert [model.id for model in open_ai(server).models.list()] == [claude(server).models.retrieve("m").id]


def test_messages_whole_and_streamed_and_the_next_turn(serve):
    server = serve()
    api, request = claude(server), {"model": "m", "messages": asking("calls"), "tools": ANTHROPIC_TOOLS}
    limits = {"max_tokens": 99, "extra_body": {"temperature": 0}}
    whole = api.messages.create(**request, **limits, thinking={"type": "enabled", "budget_tokens": 1024})
    with api.messages.stream(**request, **limits) as stream:
        text, streamed = "".join(stream.text_stream), stream.get_final_message()
    for message in (whole, streamed):
        thought, said, *calls = message.content
        assert (message.stop_reason, thought.thinking, said.text, text) == ("tool_use", THOUGHT, TEXT, TEXT)
        assert [(call.name, call.input) for call in calls] == CALLS
        prompt_tokens = message.usage.input_tokens + message.usage.cache_read_input_tokens
        assert prompt_tokens == api.messages.count_tokens(**request).input_tokens

    results = [{"type": "tool_result", "tool_use_id": call.id, "content": "rain"} for call in calls]
    turns = [{"role": "assistant", "content": whole.content}]
    turns.append({"role": "user", "content": [*results, {"type": "text", "text": cue("no need")}]})
    request["messages"] = [*asking("calls"), *turns]
    assert api.messages.count_tokens(**request).input_tokens == count(
        server, [*chat_history(server), *asking("no need")]
    )
    second = api.messages.create(**request, **limits, stop_sequences=[". B"])
    assert (second.content[-1].text, second.stop_reason, second.stop_sequence) == ("No need", "stop_sequence", ". B")


def test_messages_with_a_forced_tool_a_format_or_an_error(serve):
    server = serve()
    api, request = claude(server), {"model": "m", "messages": asking("no need"), "max_tokens": 99}
    request["extra_body"] = {"temperature": 0}
    forced = api.messages.create(**request, tools=ANTHROPIC_TOOLS, tool_choice={"type": "tool", "name": "weather"})
    assert [block.type for block in forced.content] == ["thinking", "tool_use"] and forced.content[1].input == CALLS[0][
        1
    ]
    assert isinstance(api.messages.parse(**request, output_format=Verdict).parsed_output, Verdict)
    for fields, cause in [
        ({"messages": [{"role": "user", "content": "x" * 5000}]}, "prompt is too long"),
        (
            {"messages": [{"role": "user", "content": [{"type": "image", "source": {}}]}]},
            "image needs its URL",
        ),
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "tools.0.type"),
    ]:
        with pytest.raises(anthropic.BadRequestError, match=cause) as caught:
            api.messages.create(**request | fields)
        assert caught.value.body["error"]["type"] == "invalid_request_error"
    with pytest.raises(anthropic.AuthenticationError, match="authentication_error"):
        claude(server, "wrong").messages.create(**request)


def test_every_new_route_is_behind_the_key_and_the_limits(serve):
    server = serve()
    with httpx.Client(base_url=server.url, timeout=60) as http:
        for route in ("/v1/responses", "/v1/messages", "/v1/messages/count_tokens", "/tokenize", "/detokenize"):
            assert http.post(route, json={}, headers={"x-api-key": "wrong"}).status_code == 401
            assert http.post(route, content=b" " * (5 << 20), headers={"x-api-key": KEY}).status_code == 413
            assert "the limit is 1024" in http.post(route, json={"tools": [0] * 2000}, headers={"x-api-key": KEY}).text
