"""What each route makes of a body, with no server."""

import json

import pytest

from draftwire.errors import InvalidRequestError
from orchestrator.api.endpoints import ENDPOINTS

HELLO = [{"role": "user", "content": "Hello"}]
LEAST = {
    "/v1/completions": {"prompt": "Hello"},
    "/v1/chat/completions": {"messages": HELLO},
    "/v1/responses": {"input": "Hello"},
    "/v1/messages": {"messages": HELLO},
}
every_route = pytest.mark.parametrize("route", LEAST)


def read(route, **fields):
    (request,) = ENDPOINTS[route].read(json.dumps(LEAST[route] | fields).encode(), "id").requests
    return request


@every_route
def test_a_request_has_the_bodys_model_user_and_thinking_budget(route):
    request = read(route, model="m", thinking_token_budget=7)
    assert (request.model, request.user, request.thinking_token_budget) == ("m", "", 7)
    assert read(route, thinking_token_budget=-1).thinking_token_budget is None
    for fields in ({"user": "ada"}, {"safety_identifier": "ada"}, {"metadata": {"user_id": "ada"}}):
        assert read(route, **fields).user == "ada"
    assert read(route, user="app", safety_identifier="ada").user != read(route, user="app", safety_identifier="bo").user


def test_anthropics_budget_tokens_are_the_thinking_budget():
    assert read("/v1/messages", thinking={"type": "enabled", "budget_tokens": 1024}).thinking_token_budget == 1024


@pytest.mark.parametrize(
    "form",
    [
        "user_DEVICE_account__session_SESSION",
        "user_DEVICE_account_0b7d-11_session_SESSION",
        '{"device_id":"DEVICE","account_uuid":"","session_id":"SESSION"}',
        '{"device_id":"DEVICE","account_uuid":"","session_id":"SESSION","parent_session_id":"SESSION"}',
    ],
)
def test_claude_codes_sessions_are_one_users(form):
    def user(device, session):
        user_id = form.replace("DEVICE", device * 64).replace("SESSION", session)
        return read("/v1/messages", metadata={"user_id": user_id}).user

    assert user("a", "1-2") == user("a", "3-4") != user("b", "1-2")


@pytest.mark.parametrize("name", ["guest_session_12", '{"session_id": "12"}', "{12"])
def test_any_other_name_is_kept_whole(name):
    assert read("/v1/messages", metadata={"user_id": name}).user == name


@every_route
def test_a_field_that_is_not_built_is_taken_only_at_its_neutral_value(route):
    assert read(route, best_of=1, bad_words=[], mirostat=0, prompt_cache_options={"prewarm": False}) == read(route)
    for name, value in [("best_of", 2), ("mirostat", 1), ("prompt_cache_options", {"prewarm": True})]:
        with pytest.raises(InvalidRequestError, match=f"{name}.* is not supported"):
            read(route, **{name: value})


@every_route
def test_a_whole_number_may_be_written_as_a_float(route):
    request = read(route, max_tokens=20.0, n=1.0, seed=3.0)
    assert request == read(route, max_tokens=20, seed=3) and type(request.max_tokens) is int
    for seed in (20.5, "20", True, 1e18):
        with pytest.raises(InvalidRequestError, match="seed"):
            read(route, seed=seed)


def test_only_openais_own_formats_promise_less_than_their_schema():
    def is_strict(route, **fields):
        return read(route, **fields).sampling.get("strict", True)

    wanted = {"type": "json_schema", "schema": {}}
    assert not is_strict("/v1/responses", text={"format": wanted})
    assert not is_strict("/v1/chat/completions", response_format={"type": "json_schema", "json_schema": {"schema": {}}})
    assert is_strict("/v1/messages", output_config={"format": wanted})
    assert is_strict("/v1/chat/completions", guided_json={})


def offered(route, **fields):
    return [tool.name for tool in read(route, **fields).prompt.tools]


def function(name, **fields):
    return {"type": "function", "name": name, **fields}


def anthropic_tool(name, **fields):
    return {"name": name, "input_schema": {"type": "object"}, **fields}


def text(words):
    return {"type": "text", "text": words}


def test_claude_codes_billing_header_is_no_part_of_the_prompt():
    header = "x-anthropic-billing-header: cc_version=2.1.358.640; cc_entrypoint=sdk-cli;"
    plain = read("/v1/messages", system="Be brief.")
    assert read("/v1/messages", system=[text(header), text("Be brief.")]) == plain
    assert read("/v1/messages", system=f"{header}\nBe brief.") == plain
    assert header in read("/v1/messages", system=f"Explain {header}").prompt.messages[0]["content"]


def test_a_hosted_tool_is_left_out_unless_the_request_depends_on_it():
    search, anthropics = {"type": "web_search"}, {"type": "web_search_20250305", "name": "web_search"}
    assert offered("/v1/responses", tools=[search, function("f")]) == ["f"]
    assert offered("/v1/messages", tools=[anthropics, anthropic_tool("f")]) == ["f"]
    for choice in (search, {"type": "allowed_tools", "mode": "auto", "tools": [search]}):
        with pytest.raises(InvalidRequestError, match="web_search is not supported"):
            read("/v1/responses", tools=[search, function("f")], tool_choice=choice)
    with pytest.raises(InvalidRequestError, match="no other tool"):
        read("/v1/messages", tools=[anthropics])


def test_namespaces_keep_tools_of_one_name_apart():
    def namespace(name):
        return {"type": "namespace", "name": name, "description": f"All of {name}.", "tools": [function("f")]}

    call = {"type": "function_call", "call_id": "1", "namespace": "b", "name": "f", "arguments": "{}"}
    chat = read("/v1/responses", tools=[function("f"), namespace("a"), namespace("b")], input=[call]).prompt
    assert [tool.name for tool in chat.tools] == ["f", "a__f", "b__f"] and "All of a." in chat.tools[1].description
    assert chat.messages[0]["tool_calls"][0]["function"]["name"] == "b__f"
    with pytest.raises(InvalidRequestError, match="another tool also has the name a__f"):
        read("/v1/responses", tools=[function("a__f"), namespace("a")])
    with pytest.raises(InvalidRequestError, match="the limit is 1024"):
        read("/v1/responses", tools=[namespace("a") | {"tools": [function(str(n)) for n in range(1025)]}])


def test_a_custom_tools_calls_and_format_reach_the_model():
    def custom(syntax, definition):
        return {
            "type": "custom",
            "name": syntax,
            "format": {"type": "grammar", "syntax": syntax, "definition": definition},
        }

    items = [
        {"type": "custom_tool_call", "call_id": "1", "name": "lark", "input": "ab"},
        {"type": "custom_tool_call_output", "call_id": "1", "output": "done"},
    ]
    chat = read("/v1/responses", tools=[custom("lark", 'start: "ab"'), custom("regex", "a|b")], input=items).prompt
    lark, regex = chat.tools
    assert 'start: "ab"' in lark.description
    assert regex.strict and regex.parameters["properties"]["input"]["pattern"] == "^(?:a|b)$"
    assert chat.messages[0]["tool_calls"][0]["function"]["arguments"] == {"input": "ab"}
    assert chat.messages[1] == {"role": "tool", "tool_call_id": "1", "content": "done"}


def test_a_deferred_function_waits_for_the_clients_search():
    deferred, search = function("f", defer_loading=True), {"type": "tool_search", "execution": "client"}
    found = [{"type": "tool_search_output", "call_id": "1", "tools": [deferred]}]
    assert offered("/v1/responses", tools=[search, deferred]) == ["tool_search"]
    assert offered("/v1/responses", tools=[search], input=found) == ["tool_search", "f"]
    assert offered("/v1/responses", tools=[{"type": "tool_search"}, deferred]) == ["f"]
    added = {"type": "additional_tools", "role": "developer", "tools": [function("g")]}
    assert offered("/v1/responses", input=[added, *HELLO]) == ["g"]


def test_a_conversation_loads_and_withdraws_anthropics_tools():
    tools = [anthropic_tool("f", defer_loading=True), anthropic_tool("search")]

    def after(role, block):
        return offered("/v1/messages", tools=tools, messages=[*HELLO, {"role": role, "content": [block]}])

    result = {"type": "tool_result", "tool_use_id": "1", "content": [{"type": "tool_reference", "tool_name": "f"}]}
    assert after("user", text("More")) == ["search"]
    assert after("user", result) == ["search", "f"]
    assert after("system", {"type": "tool_addition", "tool": {"type": "tool_reference", "name": "f"}}) == [
        "search",
        "f",
    ]
    assert after("system", {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "search"}}) == []
    hosted = {"type": "tool_search_tool_bm25_20251119", "name": "tool_search_tool_bm25"}
    assert offered("/v1/messages", tools=[hosted, *tools]) == ["f", "search"]


def test_text_that_templates_have_no_place_for_reaches_the_model():
    document = {"type": "document", "title": "TITLE", "context": "CONTEXT", "source": {"type": "text", "data": "DATA"}}
    found = {"type": "search_result", "title": "", "source": "SOURCE", "content": [text("FOUND")]}
    messages = [{"role": "user", "content": [document, found]}]
    tools = [anthropic_tool("f", input_examples=[{"a": "EXAMPLE"}])]
    chat = read("/v1/messages", messages=messages, tools=tools).prompt
    assert all(word in chat.messages[0]["content"] for word in ("TITLE", "CONTEXT", "DATA", "SOURCE", "FOUND"))
    assert "EXAMPLE" in chat.tools[0].description
    (tool,) = read("/v1/responses", tools=[function("f", output_schema={"title": "SCHEMA"})]).prompt.tools
    assert "SCHEMA" in tool.description


def test_a_system_message_can_expire_and_set_the_effort():
    passing = {"role": "system", "content": "Once", "clear_at": "next_user_message"}
    effort = {"role": "system", "output_config": {"effort": "low"}}
    chat = read("/v1/messages", messages=[*HELLO, passing, effort, *HELLO, passing]).prompt
    assert [message["content"] for message in chat.messages] == ["Hello", "Hello", "Once"]
    assert chat.template_kwargs["reasoning_effort"] == "low"


def test_the_reasoning_context_says_which_turns_keep_their_thinking():
    def thoughts(context):
        thought = {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm"}]}
        chat = read("/v1/responses", input=[*HELLO, thought, *HELLO, thought], reasoning={"context": context}).prompt
        return [message.get("reasoning") for message in chat.messages[1::2]]

    assert (thoughts("current_turn"), thoughts("all_turns")) == ([None, "Hm"], ["Hm", "Hm"])
