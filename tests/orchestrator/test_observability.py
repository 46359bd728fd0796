"""What an operator can ask of a request, and see of it."""

import logging
import re
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from fastapi.openapi.models import OpenAPI

from draftwire.client import Client
from draftwire.errors import CAUSES, ContextLengthError, InvalidRequestError
from orchestrator.planning.outlook import Outlook
from orchestrator.planning.planner import Planner
from tests.support.cluster import ANY_PORT, eventually, read_trace, target_load
from tests.support.commands import invoke
from tests.support.metrics import metric
from tests.support.models import TARGET

NINE = {"seed": 1, "max_tokens": 9, "ignore_eos": True}
HELLO = [{"role": "user", "content": "Hello"}]
PROMPTS = {
    "/v1/completions": {"prompt": "Hi"},
    "/v1/chat/completions": {"messages": HELLO},
    "/v1/responses": {"input": "Hi"},
    "/v1/messages": {"messages": HELLO},
}


@pytest.fixture
def server(cluster, tmp_path):
    flags = {"http": ANY_PORT, "num_speculative_tokens": 1, "trace": str(tmp_path / "trace")}
    return cluster.orchestrator(drafter=cluster.drafter(), **flags)


def post(server, route, headers=None, **fields):
    return httpx.post(server.url + route, json=PROMPTS[route] | NINE | fields, headers=headers, timeout=60)


def test_a_request_turns_drafting_off_or_fixes_its_length(server):
    client = Client(server.address)
    results = [client.complete("Hi", **NINE, num_speculative_tokens=length) for length in (None, 0, 3)]
    assert results[0].token_ids == results[1].token_ids == results[2].token_ids
    figures = [(each.finish.acceptance.rounds, each.finish.acceptance.draft_tokens) for each in results]
    assert figures == [(5, 4), (9, 0), (3, 6)]
    for length in (-1, 257):
        with pytest.raises(InvalidRequestError, match="num_speculative_tokens must be from 0 to 256"):
            client.complete("Hi", num_speculative_tokens=length)


def test_every_dialects_usage_says_how_drafting_went(server):
    for route in PROMPTS:
        usage = post(server, route, num_speculative_tokens=3).json()["usage"]
        assert usage["speculation"] == {"rounds": 3, "draft_tokens": 6, "accepted_tokens": 6}
    usage = post(server, "/v1/completions", n=2, num_speculative_tokens=0).json()["usage"]
    assert usage["speculation"] == {"rounds": 18, "draft_tokens": 0, "accepted_tokens": 0}


def test_the_clients_id_names_the_request_in_the_reply_the_trace_and_every_programs_log(server, caplog, tmp_path):
    caplog.set_level(logging.INFO)
    before = time.time()
    reply = post(server, "/v1/chat/completions", {"X-Request-Id": "order-17"})
    assert (reply.headers["x-request-id"], reply.json()["id"]) == ("order-17", "chatcmpl-order-17")
    lines = read_trace(tmp_path / "trace")
    assert lines and all(line["request"] == "order-17" and before <= line["time"] <= time.time() for line in lines)
    Client(server.address).complete("Hi", **NINE, request_id="two\nlines é" + "x" * 500)
    for name in ("order-17", "two%0Alines%20%C3%A9" + "x" * 180):
        for words in (r"\d+ prompt tokens", "Verify stream opened", "Propose stream opened"):
            assert re.search(f"request {name}: {words}", caplog.text)
    for fields in ({"stream": True}, {"top_p": "wide"}):
        assert post(server, "/v1/messages", {"X-Request-Id": "a"}, **fields).headers["x-request-id"] == "a"


def test_each_failure_counts_once_under_its_cause(server, caplog):
    caplog.set_level(logging.INFO)
    client = Client(server.address)
    post(server, "/v1/completions", stream=True)
    post(server, "/v1/completions", private_words=1)
    post(server, "/v1/responses", top_p=7.0)
    post(server, "/v1/messages", model="another")
    with pytest.raises(ContextLengthError):
        client.complete("x" * 3000)
    expected = dict.fromkeys(CAUSES, 0) | {"invalid_request": 2, "unknown_model": 1, "context_length": 1}
    assert {cause: metric(server.url, "request_failure_total", cause=cause) for cause in CAUSES} == expected
    assert metric(server.url, "prefix_cache_queries_total", model_name=TARGET) == len("Hi")
    assert "ended early: context_length" in caplog.text and "private_words" not in caplog.text


def test_clients_that_leave_and_a_target_that_is_lost_are_counted(cluster):
    gate, targets = threading.Event(), [cluster.target(private=True), cluster.target(private=True)]
    drafter = cluster.scripted(lambda tokens, budget: gate.wait(120) and [])
    server = cluster.orchestrator(targets, drafter, http=ANY_PORT, num_speculative_tokens=1, draft_timeout=120)
    client, body = Client(server.address), {"prompt": "Hi", "stream": True, **NINE}
    next(client.generate("Hi", **NINE))
    with httpx.stream("POST", f"{server.url}/v1/completions", json=body, timeout=60):
        pass
    eventually(lambda: metric(server.url, "request_failure_total", cause="cancelled") == 2)

    def busy_targets():
        return [each for each in targets if target_load(each).open_sequences]

    eventually(lambda: not busy_targets())
    with ThreadPoolExecutor(1) as pool:
        answer = pool.submit(client.complete, "Hi", **NINE)
        eventually(busy_targets)[0].stop()
        gate.set()
        assert len(answer.result().token_ids) == 9
    assert metric(server.url, "failovers_total", role="target") == 1
    for state in ("serving", "unavailable"):
        eventually(lambda state=state: metric(server.url, "num_replicas", role="target", state=state) == 1)
    assert "failovers: 1 from a target" in invoke("status", "--server", server.address).stdout


def test_status_gives_the_planners_estimate_and_why_drafting_rests(cluster, server, monkeypatch):
    monkeypatch.setattr(Planner, "outlook", lambda self, target: Outlook(0.9, "it does not pay"))
    status = invoke("status", "--server", server.address).stdout
    assert "speed-up: about 0.90 times" in status and "drafting rests: it does not pay" in status
    assert [metric(server.url, f"spec_decode_{name}") for name in ("estimated_speedup", "resting")] == [0.9, 1]
    status = invoke("status", "--server", cluster.orchestrator().address).stdout
    assert "speed-up" not in status and "drafting rests: no drafter is configured" in status


def test_the_api_describes_itself(server):
    reply = httpx.get(f"{server.url}/openapi.json", timeout=60)
    document = reply.json()
    OpenAPI.model_validate(document)
    schemas = document["components"]["schemas"]
    assert set(re.findall(r'"#/components/schemas/(.*?)"', reply.text)) <= schemas.keys()
    for route, fields in PROMPTS.items():
        reference = document["paths"][route]["post"]["requestBody"]["content"]["application/json"]["schema"]["$ref"]
        known = schemas[reference.rpartition("/")[2]]["properties"]
        assert {*fields, "num_speculative_tokens", "metadata", "n_predict"} <= known.keys()
    assert invoke("--version").stdout == f"draftwire {document['info']['version']}\n"
