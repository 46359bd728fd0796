"""The Target service, over gRPC."""

import math
from dataclasses import replace

import grpc
import numpy as np
import pytest
import torch
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase
from safetensors.torch import load_file

from draftwire.hidden_states import FINAL_NORM, HiddenStateIndices, Rows
from draftwire.sampling import OpenedSequence, SamplingParams
from draftwire.tree import ROOT, TokenTree
from draftwire.v1 import target_pb2 as pb
from draftwire.verification import VerifyOpen
from target_service import forward_pass
from target_service.server import TargetServicer
from target_service.walk import Walker
from tests.support.cluster import eventually, is_empty, target_load
from tests.support.heads import target_states
from tests.support.models import TARGET, VOCAB
from tests.support.service_calls import SLOT_BYTES, Verifying, opening, proposals

EXPECTED = load_file(f"{TARGET}/expected.safetensors")
PROMPT, GREEDY = EXPECTED["tokens"][:-1].tolist(), EXPECTED["greedy"].tolist()
START = len(PROMPT)
PLAIN = opening(PROMPT)


def tree(tokens, parents, base=START):
    """For sequence 1."""
    return proposals({1: TokenTree(tuple(tokens), tuple(parents))}, {1: base})


def sampled(**params):
    return opening(PROMPT, sampling=SamplingParams(**params))


def decode(call, openings):
    """Each sequence's output, to its `max_length`."""
    call.tell(openings, limits=dict.fromkeys(openings, 999))
    outputs = {sequence: [] for sequence in openings}
    while any(len(each.tokens) + len(outputs[id]) < each.max_length for id, each in openings.items()):
        for sequence, tokens in call.tokens().items():
            outputs[sequence] += tokens
    call.tell(closed=list(openings))
    return outputs


def test_the_accepted_path_runs_through_a_later_sibling(call):
    call.tell({1: PLAIN}, limits={1: START}, proposals=tree([1, GREEDY[0], GREEDY[1], 2, GREEDY[1]], [-1, -1, 0, 1, 1]))
    result = call.result()
    assert (result.nodes, result.tokens) == ([[1, 4, ROOT]], [GREEDY[:3]])
    call.tell(limits={1: START + 3})
    assert call.tokens() == {1: GREEDY[3:4]}


@pytest.mark.parametrize("ending", [{"stop": GREEDY[2:3]}, {"max_length": START + 3}])
def test_a_sequence_ends_inside_its_tree_and_what_is_then_said_of_it_is_ignored(call, ending):
    call.tell({1: opening(PROMPT, **ending)}, limits={1: 999}, proposals=tree(GREEDY[:6], range(-1, 5)))
    result = call.result()
    assert (result.nodes, result.tokens) == ([[0, 1, 2]], [GREEDY[:3]])
    call.tell({2: PLAIN}, limits={1: 999, 2: START}, proposals=tree([1], [-1], base=99))
    assert (call.tokens(), call.errors) == ({2: GREEDY[:1]}, {})


def test_a_sequence_resumes_from_its_tokens_alone(call):
    first = replace(sampled(seed=4, frequency_penalty=-1.5, repetition_penalty=1.2), max_length=START + 12)
    whole = decode(call, {1: first})[1]
    assert decode(call, {1: replace(first, tokens=(*PROMPT, *whole[:6]))})[1] == whole[6:]


def test_a_grammar_gives_the_same_tokens_with_a_tree_and_after_a_resumption(call):
    first = replace(sampled(seed=4, regex="([a-c][0-9])+;{9}"), max_length=START + 8)
    whole = decode(call, {1: first})[1]
    assert bytes(whole[:2]).isalnum() and whole[0] in b"abc"
    assert decode(call, {1: replace(first, tokens=(*PROMPT, *whole[:3]))})[1] == whole[3:]
    call.tell({1: first}, limits={1: START}, proposals=tree([GREEDY[0], *whole[:3]], [-1, -1, 1, 2]))
    assert call.tokens() == {1: whole[:4]}


def test_sequences_that_lose_their_cache_to_each_other_keep_their_tokens(cluster, call):
    openings = {seed: replace(sampled(seed=seed), max_length=80) for seed in range(4)}
    small = cluster.target(private=True, max_model_len=128, kv_cache_memory_bytes=128 * SLOT_BYTES)
    with Verifying(small) as crowded:
        assert decode(crowded, openings) == decode(call, openings)
    assert target_load(small).preemptions
    eventually(lambda: is_empty(target_load(small)))


def test_hidden_states_cover_the_prompt_in_chunks_and_then_the_accepted_path(call, monkeypatch):
    monkeypatch.setattr(forward_pass, "CHUNK_BYTES", 4 * 3 * 32 * 4)
    taps, proposed = (0, 5, FINAL_NORM), TokenTree((1, GREEDY[0], GREEDY[1]), (-1, -1, 1))
    prompt_states = call.stub.GetPromptStates(pb.GetPromptStatesRequest(sequence=1), timeout=60)  # before its opening
    call.tell(
        {1: VerifyOpen(OpenedSequence(1, PLAIN), prompt_states=True), 2: PLAIN, 3: PLAIN},
        wanted_states={1: HiddenStateIndices(taps, Rows.ALL), 2: HiddenStateIndices(taps, Rows.LAST)},
        limits=dict.fromkeys((1, 2, 3), START),
        proposals=proposals({1: proposed, 2: proposed}, {1: START, 2: START}),
    )
    states = call.receive().hidden_states
    parts = [*(part.hidden_states for part in prompt_states), states[1]]
    assert [(part.start, part.shape[0]) for part in parts] == [(0, 4), (4, 4), (8, 4), (12, 2), (14, 3)]
    expected = torch.stack([target_states(PROMPT + GREEDY[:2])[tap] for tap in taps], 1).numpy()
    np.testing.assert_allclose(np.frombuffer(b"".join(part.data for part in parts), "<f4"), expected.ravel(), atol=1e-4)

    assert (states[2].start, states[2].shape) == (16, (1, 3, 32)) and 3 not in states
    np.testing.assert_allclose(np.frombuffer(states[2].data, "<f4"), expected[-1].ravel(), atol=1e-4)
    with pytest.raises(grpc.RpcError, match="not opened with prompt_states"):
        next(call.stub.GetPromptStates(pb.GetPromptStatesRequest(sequence=2), timeout=60))


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"proposals": tree([1, 2], [1, -1])}, "not -1 or an earlier node"),
        ({"proposals": tree([1], [0])}, "not -1 or an earlier node"),
        ({"proposals": tree([1], [-2])}, "not -1 or an earlier node"),
        ({"proposals": tree([VOCAB], [-1])}, "outside the vocabulary"),
        ({"proposals": tree([1, 1], [-1, -1])}, "siblings"),
        ({"proposals": tree([1] * 257, range(-1, 256))}, "the limit is 256"),
        ({"wanted_states": {1: HiddenStateIndices((9,), Rows.LAST)}}, "8 layers"),
        ({"wanted_states": {1: HiddenStateIndices((1,) * 2000, Rows.LAST)}}, "the limit is 1024"),
        ({"opening": opening([])}, "empty"),
        ({"opening": opening(PROMPT, prompt_length=99)}, "prompt_length"),
        ({"opening": opening(PROMPT, max_length=2049)}, "context of 2048"),
        ({"opening": opening(PROMPT, stop=[999])}, "stop_token_ids"),
        ({"opening": opening(PROMPT, stop=range(2000))}, "the limit is 1024"),
        ({"opening": sampled(temperature=math.nan)}, "temperature"),
        ({"opening": sampled(top_k=-1)}, "top_k"),
        ({"opening": sampled(logit_bias={3: math.inf})}, "logit_bias"),
        ({"opening": sampled(regex="(")}, "regex"),
    ],
)
def test_a_malformed_opening_tree_or_grammar_ends_its_sequence_alone(call, fields, cause):
    fields = dict(fields)
    call.tell({1: fields.pop("opening", PLAIN), 2: PLAIN}, limits={1: START}, **fields)
    assert call.error(1).status == "INVALID_ARGUMENT"
    assert cause in str(call.error(1))
    call.tell({1: PLAIN}, limits={1: START, 2: START})
    assert call.tokens() == {1: GREEDY[:1], 2: GREEDY[:1]}


@pytest.mark.parametrize(
    "fields",
    [
        {"opened": {1: PLAIN, 2: PLAIN}, "proposals": tree([1], [-1], base=START + 1)},
        {"opened": {1: VerifyOpen(OpenedSequence(1, PLAIN), "another target's"), 2: PLAIN}},
    ],
)
def test_a_premature_tree_or_a_misdirected_opening_commits_nothing(call, fields):
    call.tell(limits={1: START, 2: START}, **fields)
    assert call.tokens() == {2: GREEDY[:1]}
    assert call.errors[1].status == "FAILED_PRECONDITION"


def test_a_sequence_with_no_token_left_fails_alone(call):
    hopeless = opening(PROMPT, sampling=SamplingParams(min_tokens=1), stop=range(VOCAB))
    call.tell({1: hopeless, 2: PLAIN}, limits={1: START, 2: START})
    assert call.tokens() == {2: GREEDY[:1]}
    assert "every token is ruled out" in str(call.error(1))


def test_an_error_that_crosses_a_new_opening_of_its_id_ends_that_too(cluster, monkeypatch):
    """Or the engine would keep a sequence that its stream has forgotten, and could be given the id once more."""
    receive, held = TargetServicer._receive, []

    def receive_together(self, stream, message):
        held.append(message)
        if len(held) == 2:
            for each in held:
                receive(self, stream, each)

    monkeypatch.setattr(TargetServicer, "_receive", receive_together)
    with Verifying(target := cluster.target(private=True)) as call:
        call.tell({1: opening([])})
        call.tell({1: PLAIN, 2: opening(PROMPT, max_length=START + 9)}, limits={1: START, 2: 999}, round=1, wait_ms=50)
        while call.result().verified.bases[-1] < START + 8:
            pass
        eventually(lambda: (load := target_load(target)).free_cache_tokens == load.cache_tokens, seconds=20)


TWICE = [{"sequence": {"sequence": 1, "opening": {"tokens": [1], "prompt_length": 1, "max_length": 9}}}] * 2


@pytest.mark.parametrize(
    ("message", "cause"),
    [
        (pb.VerifyRequest(), "holds nothing"),
        (pb.VerifyRequest(opened=TWICE), "open already"),
        (pb.VerifyRequest(limited=[1]), "each limit needs its sequence"),
        (pb.VerifyRequest(round=1, wait_ms=math.nan), "wait_ms must be"),
        (pb.VerifyRequest(trees={"sequences": [1], "bases": [1], "counts": [2**32 - 1]}), "needs a token, a parent"),
        (pb.VerifyRequest(trees={"sequences": [1, 1], "bases": [1, 1], "counts": [0, 0]}), "two trees"),
    ],
)
def test_a_message_that_cannot_be_taken_apart_ends_its_stream_and_no_other(call, target, message, cause):
    call.tell({1: PLAIN})
    with Verifying(target) as other, pytest.raises(grpc.RpcError, match=cause) as caught:
        other.tell({2: PLAIN}, limits={2: START + 9})
        other.send(message)
        other.error(2)
    assert caught.value.code() == grpc.StatusCode.INVALID_ARGUMENT
    call.tell(limits={1: START})
    assert call.tokens() == {1: GREEDY[:1]}


def test_a_failed_pass_blames_only_a_sequence_that_was_alone_in_it(call, monkeypatch):
    with monkeypatch.context() as patches:
        patches.setattr(Walker, "walk_together", lambda *arguments: 1 / 0)
        call.tell({1: PLAIN, 2: PLAIN}, limits={1: START, 2: START})
        assert call.error(1).status == call.error(2).status == "UNAVAILABLE"
        call.tell({3: PLAIN}, limits={3: START})
        assert call.error(3).status == "INTERNAL"
    call.tell({4: PLAIN}, limits={4: START})
    assert call.tokens() == {4: GREEDY[:1]}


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
