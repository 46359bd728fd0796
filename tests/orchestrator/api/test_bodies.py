"""What each route makes of a body, with no server."""

import json

import pytest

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
