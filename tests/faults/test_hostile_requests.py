"""No one request crashes a service or holds up another. `benchmarks/isolation/` has the times and the memory."""

import json
import threading

import grpc
import httpx
import psutil
import pytest

from draftwire.client import Client
from draftwire.engine.sampling.isolated_grammar import IsolatedGrammar
from draftwire.v1 import common_pb2, draft_pb2, draft_pb2_grpc, target_pb2, target_pb2_grpc
from tests.faults.streams import Stream, seeded_request
from tests.support.cluster import ANY_PORT, eventually, is_empty, target_load
from tests.support.hostile import PAST_A_LIMIT, TOO_COMPLEX, chain, with_schema

HOSTILE = PAST_A_LIMIT | TOO_COMPLEX
ONE_OR_TWO = json.dumps({"enum": [1, 2]})


def post(server, route, body):
    return httpx.post(server.url + route, content=json.dumps(body, separators=(",", ":")), timeout=120)


@pytest.mark.parametrize("kind", HOSTILE)
def test_it_gets_a_400_that_names_the_limit_and_a_neighbour_its_tokens(cluster, gate, kind):
    route, body, cause = HOSTILE[kind]()
    server = cluster.orchestrator(http=ANY_PORT, **gate.flags)
    neighbour = Stream(Client(server.address), seeded_request(1, 8, 10))
    gate.wait()
    response = post(server, route, body)
    assert response.status_code == 400 and cause in response.text, response.text[:300]
    gate.opened.set()
    neighbour.assert_undisturbed(cluster.client())


def test_a_schema_is_measured_as_it_was_sent(cluster):
    schema = {"type": "boolean", "description": "é" * 20_000, "examples": [1] * 103_000}
    assert (
        len(json.dumps(schema, separators=(",", ":"), ensure_ascii=False).encode())
        < 256 << 10
        < len(json.dumps(schema))
    )
    assert post(cluster.orchestrator(http=ANY_PORT), *with_schema(schema)).status_code == 200


def test_long_chains_within_the_limit_and_recursive_schemas_work(cluster):
    server = cluster.orchestrator(http=ANY_PORT)
    for schema in (chain(500), {"type": "array", "items": {"$ref": "#"}}):
        assert post(server, *with_schema(schema)).status_code == 200


def test_a_grammar_that_is_slow_in_mid_stream_holds_up_nobody(cluster, monkeypatch):
    reached, released, allowed = threading.Event(), threading.Event(), IsolatedGrammar.allowed
    calls = []

    def slow_after_the_opening(self):
        calls.append(self)
        if len(calls) == 2:
            reached.set()
            released.wait(300)
        return allowed(self)

    monkeypatch.setattr(IsolatedGrammar, "allowed", slow_after_the_opening)
    client = cluster.client()
    slow = Stream(client, ("Hi", {"json_schema": ONE_OR_TWO}))
    assert reached.wait(120)
    assert client.complete("Hi", json_schema=ONE_OR_TWO, timeout=120).text.strip() in ("1", "2")
    assert slow.running
    released.set()
    assert slow.wait().error is None


def test_grammars_leave_no_process_and_outlive_their_worker(cluster):
    client, others = cluster.client(cluster.target(private=True)), psutil.Process().children()
    expected = client.complete("Hi", json_schema=ONE_OR_TWO, seed=1).text
    (worker,) = (child for child in psutil.Process().children() if child not in others)
    eventually(lambda: not worker.children())
    worker.kill()
    assert client.complete("Hi", json_schema=ONE_OR_TWO, seed=1).text == expected


def opened(tokens):
    opening = common_pb2.Opening(tokens=[261] * tokens, prompt_length=1, max_length=tokens + 1)
    return [{"sequence": {"sequence": 1, "opening": opening}}]


def test_an_enormous_opening_is_refused_by_both_services(cluster):
    with grpc.insecure_channel(cluster.target().address) as channel:
        verify = target_pb2_grpc.TargetStub(channel).Verify
        (reply,) = verify(iter([target_pb2.VerifyRequest(opened=opened(3_000_000))]))
        assert "the limit is 2097152" in reply.errors[0].details
        with pytest.raises(grpc.RpcError, match="larger than max"):
            list(verify(iter([target_pb2.VerifyRequest(opened=[{"output_fingerprint": "x" * (34 << 20)}])])))
    with grpc.insecure_channel(cluster.drafter().address) as channel:
        propose = draft_pb2_grpc.DraftStub(channel).Propose
        (reply,) = propose(iter([draft_pb2.ProposeRequest(opened=opened(10_000_000))]))
        assert "the limit is 2097152" in reply.errors[0].details
    eventually(lambda: is_empty(target_load(cluster.target())))
