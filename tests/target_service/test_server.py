"""The Target service, through its generated stubs."""

import math
import threading

import grpc
import numpy as np
import pytest
import torch
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase
from safetensors.torch import load_file

from draftwire.v1 import common_pb2 as common
from draftwire.v1 import target_pb2 as pb
from draftwire.v1.target_pb2_grpc import TargetStub
from draftwire.wire import common as wire
from target_service import verification
from tests.support.cluster import eventually, is_empty, target_load
from tests.support.models import TARGET, reference_model

EXPECTED = load_file(f"{TARGET}/expected.safetensors")
PROMPT, GREEDY = EXPECTED["tokens"][:-1].tolist(), EXPECTED["greedy"].tolist()


def opening(fingerprint="", **changes):
    fields = {
        "tokens": PROMPT,
        "prompt_length": len(PROMPT),
        "max_length": 64,
        "sampling": {"temperature": 0},
        **changes,
    }
    return pb.VerifyRequest(open=pb.VerifyOpen(opening=common.Opening(**fields), output_fingerprint=fingerprint))


def round(tokens=(), parents=(), committed=0, **indices):
    tree = common.TokenTree(tokens=tokens, parents=parents)
    return pb.VerifyRequest(
        round=pb.VerifyRound(committed=committed or len(PROMPT), tree=tree, hidden_state_indices=indices)
    )


@pytest.fixture
def verify(cluster):
    with grpc.insecure_channel(cluster.target(enable_prefix_caching=False).address) as channel:
        yield lambda *requests: TargetStub(channel).Verify(iter(requests), timeout=30)


def test_the_accepted_path_runs_through_a_later_sibling(verify):
    (reply,) = verify(opening(), round([1, GREEDY[0], GREEDY[1], 2, GREEDY[1]], [-1, -1, 0, 1, 1]))
    assert (reply.result.accepted, reply.result.tokens) == ([1, 4], GREEDY[:3])


def test_a_sequence_resumes_from_its_tokens_alone(verify):
    sampling = {"seed": 4, "frequency_penalty": -1.5, "repetition_penalty": 1.2}
    rounds = [round(committed=len(PROMPT) + i) for i in range(12)]
    whole = [reply.result.tokens[0] for reply in verify(opening(sampling=sampling), *rounds)]
    resumed = verify(opening(tokens=PROMPT + whole[:6], sampling=sampling), *rounds[6:])
    assert [reply.result.tokens[0] for reply in resumed] == whole[6:]


def test_hidden_states_cover_the_prompt_in_chunks_and_then_the_accepted_path(verify, monkeypatch):
    monkeypatch.setattr(verification, "CHUNK_BYTES", 4 * 3 * 32 * 4)
    wanted = {"layers": [0, 5], "final_norm": True}
    tree = [1, GREEDY[0], GREEDY[1]], [-1, -1, 1]
    *chunks, last = verify(opening(), round(*tree, **wanted, rows=common.HIDDEN_STATE_ROWS_ALL))
    parts = [*(chunk.hidden_states for chunk in chunks), last.result.hidden_states]
    assert [(part.start, part.shape[0]) for part in parts] == [(0, 4), (4, 4), (8, 4), (12, 2), (14, 3)]
    with torch.no_grad():
        states = reference_model(TARGET)(torch.tensor([PROMPT + GREEDY[:2]]), output_hidden_states=True).hidden_states
    expected = torch.stack([states[0][0], states[5][0], states[-1][0]], 1).numpy()
    np.testing.assert_allclose(np.frombuffer(b"".join(part.data for part in parts), "<f4"), expected.ravel(), atol=1e-4)

    (only,) = verify(opening(), round(*tree, **wanted, rows=common.HIDDEN_STATE_ROWS_LAST))
    assert (only.result.hidden_states.start, only.result.hidden_states.shape) == (16, [1, 3, 32])
    np.testing.assert_allclose(np.frombuffer(only.result.hidden_states.data, "<f4"), expected[-1].ravel(), atol=1e-4)


@pytest.mark.parametrize(
    ("requests", "cause"),
    [
        ([round()], "must begin with an `open`"),
        ([opening(), opening()], "must be a `round`"),
        ([opening(), round([1, 2], [-1])], "2 tokens but 1 parents"),
        ([opening(), round([1, 2], [1, -1])], "node 0 has parent 1"),
        ([opening(), round([1], [0])], "node 0 has parent 0"),
        ([opening(), round([1], [-2])], "node 0 has parent -2"),
        ([opening(), round([262], [-1])], "outside the vocabulary"),
        ([opening(), round([1, 1], [-1, -1])], "siblings"),
        ([opening(), round([1] * 257, range(-1, 256))], "the limit is 256"),
        ([opening(), round(layers=[9], rows=1)], "8 layers"),
        ([opening(), round(layers=[1], rows=7)], "not a known value"),
        ([opening(tokens=[])], "empty"),
        ([opening(prompt_length=99)], "prompt_length"),
        ([opening(max_length=2049)], "context of 2048"),
        ([opening(stop_token_ids=[999])], "stop_token_ids"),
        ([opening(sampling={"temperature": math.nan})], "temperature"),
        ([opening(sampling={"top_k": -1})], "top_k"),
        ([opening(sampling={"logit_bias": {3: math.inf}})], "logit_bias"),
    ],
)
def test_a_malformed_message_is_refused_and_harms_nobody(cluster, verify, requests, cause):
    with pytest.raises(grpc.RpcError) as caught:
        list(verify(*requests))
    assert caught.value.code() == grpc.StatusCode.INVALID_ARGUMENT
    assert cause in caught.value.details()
    assert [reply.result.tokens for reply in verify(opening(), round())] == [GREEDY[:1]]
    eventually(lambda: is_empty(target_load(cluster.target(enable_prefix_caching=False))))


@pytest.mark.parametrize(
    ("requests", "replies"),
    [
        ([opening(), round(), round()], 1),
        ([opening(), round(committed=3)], 0),
        ([opening(max_length=16), round(), round(committed=16)], 1),
        ([opening("another target's"), round()], 0),
    ],
)
def test_a_repeated_stale_or_misdirected_round_commits_nothing(verify, requests, replies):
    received = []
    with pytest.raises(grpc.RpcError) as caught:
        received.extend(verify(*requests))
    assert caught.value.code() == grpc.StatusCode.FAILED_PRECONDITION
    assert len(received) == replies


def test_an_error_is_not_lost_when_it_meets_the_prompts_hidden_states(verify, monkeypatch):
    sending, encode_states = threading.Event(), wire.encode_states
    monkeypatch.setattr(wire, "encode_states", lambda states: sending.set() or encode_states(states))
    monkeypatch.setattr(verification, "walk", lambda *arguments: sending.wait(20) / 0)
    received = []
    with pytest.raises(grpc.RpcError) as caught:
        received.extend(verify(opening(), round(layers=[1], rows=common.HIDDEN_STATE_ROWS_ALL)))
    assert caught.value.code() == grpc.StatusCode.INTERNAL
    assert [reply.HasField("hidden_states") for reply in received] == [True]


def test_all_three_have_health_and_reflection(cluster):
    for name, server in {
        "Target": cluster.target(),
        "Draft": cluster.drafter(),
        "Generation": cluster.orchestrator(),
    }.items():
        with grpc.insecure_channel(server.address) as channel:
            reply = health_pb2_grpc.HealthStub(channel).Check(
                health_pb2.HealthCheckRequest(service=f"draftwire.v1.{name}")
            )
            assert reply.status == health_pb2.HealthCheckResponse.SERVING
            assert f"draftwire.v1.{name}" in ProtoReflectionDescriptorDatabase(channel).get_services()
