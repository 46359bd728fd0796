"""What an operator can ask of a request, and see of it."""

import logging
import re
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import httpx
import pytest
from fastapi.openapi.models import OpenAPI

from draftwire.client import Client
from draftwire.errors import CAUSES, ContextLengthError, InvalidRequestError
from orchestrator.planning.planner import Planner, SpeedupEstimate
from target_service.forward_pass import ForwardPass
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
        for words in (r"\d+ prompt tokens", "Verify sequence opened", "Propose sequence opened"):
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


def test_status_gives_the_planners_estimate_and_why_drafting_rests(cluster, monkeypatch):
    monkeypatch.setattr(Planner, "estimate", lambda self: SpeedupEstimate(0.9, "it does not pay"))
    server = cluster.orchestrator(drafter=cluster.drafter(), http=ANY_PORT)
    post(server, "/v1/completions")
    status = invoke("status", "--server", server.address).stdout
    assert "speed-up: about 0.90 times" in status and "drafting rests: it does not pay" in status
    assert [metric(server.url, f"spec_decode_{name}") for name in ("estimated_speedup", "resting")] == [0.9, 1]
    status = invoke("status", "--server", cluster.orchestrator().address).stdout
    assert "speed-up" not in status and "drafting rests: no drafter is configured" in status


MODES = {
    "plain": {"num_speculative_tokens": 0},
    "fixed": {"num_speculative_tokens": 2},
    "planned": {},
    "taking turns": {"draft_ahead": False},
    "ahead": {"draft_ahead": True},
}


@pytest.mark.parametrize("mode", MODES)
def test_the_metrics_the_trace_and_the_replies_agree(cluster, tmp_path, mode):
    flags = {"http": ANY_PORT, "trace": str(tmp_path / "trace"), **MODES[mode]}
    server, started = cluster.orchestrator(drafter=cluster.drafter(quantization="int4"), **flags), time.time()
    chunks = list(Client(server.address).generate("Hi", n=3, seed=1, max_tokens=80, ignore_eos=True))
    counts = [chunk.finish.acceptance for chunk in chunks if chunk.finish]
    lines, elapsed_ms = read_trace(tmp_path / "trace"), 1e3 * (time.time() - started)

    def total(name):
        return metric(server.url, name)

    assert total("generation_tokens_total") == 3 * 80
    assert total("num_rounds_total") == len(lines) == sum(each.rounds for each in counts)
    proposed, accepted = (sum(len(line[field]) for line in lines) for field in ("tokens", "accepted"))
    assert total("spec_decode_num_draft_tokens_total") == proposed == sum(each.draft_tokens for each in counts)
    assert total("spec_decode_num_accepted_tokens_total") == accepted == sum(each.accepted_tokens for each in counts)
    assert total("inter_token_latency_seconds_count") == 3 * 79
    assert total("spec_decode_verify_time_seconds_count") == len(lines) - 3
    hits = total("spec_decode_num_drafts_ahead_hits_total")
    assert sum(line["drafted_ahead"] for line in lines) == hits <= total("spec_decode_num_drafts_ahead_total")
    assert mode in ("planned", "ahead") or not hits
    assert mode != "plain" or proposed == total("spec_decode_draft_time_seconds_count") == 0
    assert mode != "fixed" or total("spec_decode_draft_time_seconds_count") > 0

    waits = ("draft_ms", "verify_ms", "drafter_ms", "target_ms", "network_ms")
    assert all(0 <= line[wait] <= elapsed_ms for line in lines for wait in waits)
    own = [line for line in lines if line["request"] == lines[0]["request"]]
    assert sum(line["draft_ms"] + line["verify_ms"] for line in own) <= elapsed_ms
    assert all(line["committed"] + len(line["accepted"]) + 1 == after["committed"] for line, after in pairwise(own))


def test_the_passes_over_a_long_prompt_are_not_taken_for_the_network(cluster, tmp_path, monkeypatch):
    client = cluster.client(cluster.target(private=True, max_num_batched_tokens=16), trace=str(tmp_path / "trace"))
    run = ForwardPass.run
    monkeypatch.setattr(ForwardPass, "run", lambda self: time.sleep(0.02) or run(self))
    client.complete([1] * 160, max_tokens=1)
    (line,) = read_trace(tmp_path / "trace")
    assert line["target_ms"] >= 200 and line["network_ms"] < line["target_ms"]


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
