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
    for name, value in [("best_of", 2), ("bad_words", ["a"]), ("prompt_cache_options", {"prewarm": True})]:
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
