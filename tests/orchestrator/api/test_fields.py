"""What real clients send, and what they look for in an error."""

import re

import httpx
import pytest

from draftwire.client import Client
from draftwire.errors import ConfigError
from tests.support.cluster import ANY_PORT, drafter_load, eventually

HELLO = [{"role": "user", "content": "Hello"}]
HARMLESS = {
    "metadata": {"a": "b"},
    "prompt_cache_key": "k",
    "safety_identifier": "s",
    "verbosity": "low",
    "store": True,
    "service_tier": "flex",
    "priority": 3,
    "request_id": "a\r\nb: c",
    "cache_prompt": True,
    "suffix": "",
    "cache_salt": "tenant",
    "prediction": {"type": "content", "content": "Hello there"},
}


@pytest.fixture
def server(cluster):
    return cluster.orchestrator(drafter=cluster.drafter(), http=ANY_PORT, num_speculative_tokens=3)


def post(server, route="/v1/completions", **body):
    return httpx.post(server.url + route, json={"seed": 1, "return_token_ids": True, **body}, timeout=60)


def choice(server, **body):
    return post(server, **{"prompt": "Hi", **body}).raise_for_status().json()["choices"][0]


def test_fields_that_cannot_change_the_answer_do_not(server):
    plain, full = (post(server, "/v1/chat/completions", messages=HELLO, max_tokens=9, **f) for f in ({}, HARMLESS))
    assert full.json()["choices"] == plain.json()["choices"]


def test_llama_cpps_names(server):
    assert choice(server, n_predict=5, repeat_penalty=9) == choice(server, max_tokens=5, repetition_penalty=9)
    assert len(choice(server, prompt=[1] * 2020, max_tokens=-1, ignore_eos=True)["token_ids"]) == 28


def test_on_every_route_the_context_ends_what_a_huge_max_tokens_does_not(server):
    long = [{"role": "user", "content": "x" * 2030}]
    fields = {"max_tokens": 2**40, "ignore_eos": True}
    completion = post(server, prompt=[1] * 2040, **fields).json()
    chat = post(server, "/v1/chat/completions", messages=long, **fields).json()
    response = post(server, "/v1/responses", input=long, **fields).json()
    assert [reply["usage"]["total_tokens"] for reply in (completion, chat, response)] == [2048] * 3
    assert len(Client(server.address).complete([1] * 2040, **fields).token_ids) == 8

    def stop_reason(max_tokens):
        return post(server, "/v1/messages", messages=long, max_tokens=max_tokens, ignore_eos=True).json()["stop_reason"]

    assert (stop_reason(2**40), stop_reason(2)) == ("model_context_window_exceeded", "max_tokens")


def test_a_prompt_can_be_truncated(server):
    assert choice(server, prompt="x" * 70_000 + "abc", truncate_prompt_tokens=3) == choice(server, prompt="abc")
    assert len(choice(server, prompt="x" * 3000, truncate_prompt_tokens=-1, max_tokens=8)["prompt_token_ids"]) == 2040


@pytest.mark.parametrize(
    ("fields", "pattern"),
    [
        ({"guided_regex": r"[0-9]{3}/[a-c]"}, r"[0-9]{3}/[a-c]"),
        ({"structured_outputs": {"regex": "a{2,4}"}}, "a{2,4}"),
        ({"guided_choice": ['say "é"', "🙂"]}, 'say "é"|🙂'),
        ({"structured_outputs": {"json": {"enum": [1, 2]}}}, "[12]"),
        ({"guided_json": '{"const": true}'}, "true"),
        ({"grammar": 'root ::= "(" [xy] ")"'}, r"\([xy]\)"),
        ({"structured_outputs": {"grammar": 'start: "a" ("b" | "c")'}}, "a[bc]"),
    ],
)
def test_regex_choice_and_grammar_hold_with_any_drafter(cluster, server, fields, pattern):
    held = choice(server, **fields)
    assert re.fullmatch(pattern, held["text"]) and held == choice(cluster.orchestrator(http=ANY_PORT), **fields)


@pytest.mark.parametrize("prompt", [[1] * 2048, "x" * 70_000, "é" * 65_000])
def test_an_overflow_has_the_words_and_the_code_that_frameworks_look_for(server, prompt):
    error = post(server, prompt=prompt).json()["error"]
    assert (error["type"], error["code"]) == ("invalid_request_error", "context_length_exceeded")
    assert "This model's maximum context length is 2048 tokens" in error["message"]


def test_errors_have_openais_codes_and_name_the_field(server):
    errors = [post(server, prompt="a", **fields).json()["error"] for fields in ({"model": "x"}, {"best_of": 2})]
    assert [(each["code"], each["param"]) for each in errors] == [
        ("model_not_found", "model"),
        ("unsupported_parameter", "best_of"),
    ]


def test_cors_is_off_unless_asked_for(cluster, server):
    def allowed(server, origin):
        headers = {"origin": origin, "access-control-request-method": "POST"}
        return httpx.options(f"{server.url}/v1/messages", headers=headers, timeout=60).headers.get(
            "access-control-allow-origin"
        )

    opened = cluster.orchestrator(http=ANY_PORT, api_key="key", allowed_origins='["https://a.example"]')
    assert allowed(opened, "https://a.example") == "https://a.example"
    assert not allowed(opened, "https://b.example") and not allowed(server, "https://a.example")
    with pytest.raises(ConfigError, match="--allowed-origins must be a list"):
        cluster.orchestrator(http=ANY_PORT, allowed_origins="[*]")


def test_a_salt_keeps_tenants_caches_apart(cluster):
    client, prompt = cluster.client(), "A prompt that only this test sends, and that fills pages."
    salts = ["a", "b", "", "a", "b", ""]
    cached = [client.complete(prompt, max_tokens=1, cache_salt=salt).finish.usage.cached_tokens for salt in salts]
    assert cached[:3] == [0, 0, 0] and all(cached[3:])


def test_a_salted_output_is_not_drafted_for_others(cluster):
    drafter = cluster.drafter("suffix", private=True, suffix_store_tokens=1000)
    client = cluster.client(drafter=drafter, num_speculative_tokens=4)

    def accepted(salt):
        finish = client.complete("Hi", seed=1, max_tokens=40, ignore_eos=True, cache_salt=salt).finish
        eventually(lambda: not drafter_load(drafter).open_sequences)
        return finish.acceptance.accepted_tokens

    assert accepted("a") == accepted("") < 10 and accepted("") > 20


def test_a_prediction_is_drafted_and_counted_and_changes_no_token(cluster):
    request = {"prompt": "Hi", "max_tokens": 120, "guided_regex": "[a-z]{200}", "temperature": 5}
    plain = choice(cluster.orchestrator(http=ANY_PORT), **request)
    predicted = plain["text"][:50] + "0123456789" + plain["text"][55:]
    server = cluster.orchestrator(
        drafter=cluster.drafter("suffix", private=True), http=ANY_PORT, num_speculative_tokens=8
    )
    reply = post(server, **request, prediction={"type": "content", "content": predicted}).json()
    details = reply["usage"]["completion_tokens_details"]
    assert reply["choices"] == [plain]
    assert (details["accepted_prediction_tokens"], details["rejected_prediction_tokens"]) == (115, 10)
    assert Client(server.address).info().acceptance.rounds < 30
