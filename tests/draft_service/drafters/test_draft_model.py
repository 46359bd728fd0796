"""The draft-model drafter and the Draft service, through its generated stubs."""

import asyncio
import math
from pathlib import Path
from queue import Queue

import grpc
import pytest
import torch
from safetensors.torch import load_file, save_file

from draft_service.server import DraftServicer
from draftwire.v1 import common_pb2 as common
from draftwire.v1 import draft_pb2 as pb
from draftwire.v1.draft_pb2_grpc import DraftStub
from draftwire.wire import draft as wire
from tests.support.families import LONGROPE
from tests.support.models import TARGET, VOCAB, copy_model, make_model, reference_model

PROMPT = list(b"Hello there")


def opening(**changes):
    fields = {
        "tokens": PROMPT,
        "prompt_length": len(PROMPT),
        "max_length": 99,
        "sampling": {"temperature": 0},
        **changes,
    }
    return pb.ProposeRequest(open=pb.ProposeOpen(opening=common.Opening(**fields), vocab_size=VOCAB))


def round(tokens=(), committed=0, **budget):
    budget = {"max_nodes": 4, "max_depth": 4, "max_children": 1, **budget}
    return pb.ProposeRequest(
        round=pb.ProposeRound(committed=committed or len(PROMPT) + len(tokens), tokens=tokens, budget=budget)
    )


def ahead(tokens=(), parents=(), **fields):
    budget = {"max_nodes": 2, "max_depth": 2, "max_children": 1}
    fields = {"tree": {"tokens": tokens, "parents": parents}, "budget": budget, "outcomes": 4, **fields}
    return pb.ProposeRequest(round=pb.ProposeRound(committed=len(PROMPT), ahead=fields))


@pytest.fixture
def stub(cluster):
    with grpc.insecure_channel(cluster.drafter(private=True).address) as channel:
        yield DraftStub(channel)


def test_a_fixed_tree_holds_the_models_ranked_tokens_round_after_round(stub):
    model, shape = reference_model(TARGET), [[0], [1], [0, 0], [1, 2], [1, 2, 0]]
    budget = {"max_nodes": 5, "max_children": 3, "shape": [{"ranks": path} for path in shape]}
    requests, tokens, new = Queue(), list(PROMPT), []
    replies = stub.Propose(iter(requests.get, None), timeout=30)
    requests.put(opening())
    for accepted in ([1, 2, 0], [0], [], [1, 2], [0, 0]):
        tokens += new
        requests.put(round(new, len(tokens), **budget))
        paths = {(): []}
        for ranks in map(tuple, shape):
            logits = model(torch.tensor([tokens + paths[ranks[:-1]]])).logits[0, -1]
            paths[ranks] = [*paths[ranks[:-1]], int(logits.topk(3).indices[ranks[-1]])]
        reply = next(replies)
        assert reply.committed == len(tokens)
        assert reply.tree.tokens == [paths[tuple(ranks)][-1] for ranks in shape]
        assert reply.tree.parents == [-1, -1, 0, 1, 3]
        new = [*paths[tuple(accepted)], 65]
    requests.put(None)


def test_the_confidence_cut_off_ends_a_chain(stub):
    (whole,) = stub.Propose(iter([opening(), round()]))
    reach = [math.prod(whole.confidences[: depth + 1]) for depth in range(4)]
    (cut,) = stub.Propose(iter([opening(), round(min_confidences=[reach[2] * 1.01])]))
    assert len(whole.tree.tokens) == 4
    assert cut.tree.tokens == whole.tree.tokens[:2]


def test_a_budget_of_nothing_gets_no_reply_and_a_later_round_catches_up(stub):
    replies = list(stub.Propose(iter([opening(), round([1, 2], max_nodes=0), round([3], len(PROMPT) + 3)])))
    (direct,) = stub.Propose(iter([opening(), round([1, 2, 3])]))
    assert [(reply.committed, reply.tree) for reply in replies] == [(direct.committed, direct.tree)]


def test_proposals_sent_ahead_are_those_that_each_outcome_would_get(stub):
    (first,) = stub.Propose(iter([opening(), round(max_nodes=2)]))
    chain = list(first.tree.tokens)
    replies = list(stub.Propose(iter([opening(), ahead(chain, [-1, 0], outcomes=6)])))
    assert len({tuple(reply.assumed) for reply in replies}) == 6
    for reply in replies:
        assert reply.committed == len(PROMPT)
        assert reply.assumed[:-1] == chain[: len(reply.assumed) - 1] and reply.assumed != chain[: len(reply.assumed)]
        (serial,) = stub.Propose(iter([opening(), round(reply.assumed, max_nodes=2)]))
        assert reply.tree == serial.tree


def test_trees_sent_ahead_stop_growing_when_the_time_is_up(stub):
    replies = list(stub.Propose(iter([opening(), ahead(within_ms=1e-6)])))
    assert [len(reply.tree.tokens) for reply in replies] == [1] * 4


@pytest.mark.parametrize(
    ("requests", "status", "cause"),
    [
        ([round()], "INVALID_ARGUMENT", "must begin with an `open`"),
        ([opening(sampling={"top_p": math.nan})], "INVALID_ARGUMENT", "top_p"),
        ([opening(), round([VOCAB])], "INVALID_ARGUMENT", "outside the vocabulary"),
        ([opening(), round(max_nodes=9999)], "INVALID_ARGUMENT", "limited to 256"),
        ([opening(), round(min_confidences=[math.nan])], "INVALID_ARGUMENT", "from 0 to 1"),
        ([opening(), round(shape=[{"ranks": [0, 1]}])], "INVALID_ARGUMENT", "without [0]"),
        ([opening(), pb.ProposeRequest(hidden_states={"shape": [1, 1, 32]})], "INVALID_ARGUMENT", "no hidden states"),
        ([opening(), ahead([1], [0])], "INVALID_ARGUMENT", "not -1 or an earlier node"),
        ([opening(), ahead(outcomes=33)], "INVALID_ARGUMENT", "from 1 to 32"),
        ([opening(), ahead(within_ms=math.nan)], "INVALID_ARGUMENT", "at least 0"),
        ([opening(), ahead(budget={"max_nodes": 9999})], "INVALID_ARGUMENT", "limited to 256"),
        ([opening(), round([1]), round([1])], "FAILED_PRECONDITION", "committed"),
    ],
)
def test_a_bad_message_is_refused(stub, requests, status, cause):
    with pytest.raises(grpc.RpcError) as caught:
        list(stub.Propose(iter(requests), timeout=30))
    assert caught.value.code().name == status
    assert cause in caught.value.details()


def padded(folder):
    copy_model(TARGET, folder, config={"vocab_size": VOCAB + 128})
    tensors = load_file(Path(TARGET, "model.safetensors"))
    for name in ("model.embed_tokens.weight", "lm_head.weight"):
        tensors[name] = torch.cat([tensors[name], torch.zeros(128, 32)])
    save_file(tensors, folder / "model.safetensors")
    return str(folder)


@pytest.mark.parametrize("side", ["target", "drafter"])
def test_either_vocabulary_may_be_padded(cluster, tmp_path, side):
    models = {"target": TARGET, "drafter": TARGET, side: padded(tmp_path)}
    target, drafter = cluster.target(models["target"], private=True), cluster.drafter(models["drafter"], private=True)
    options = {
        "seed": 3,
        "max_tokens": 60,
        "ignore_eos": True,
        "logit_bias": {VOCAB + 5: 3} if side == "target" else {},
    }
    drafted = cluster.client(target, drafter, num_speculative_tokens=4).complete(PROMPT, **options)
    assert drafted.token_ids == cluster.client(target).complete(PROMPT, **options).token_ids
    assert (max(drafted.token_ids) >= VOCAB) == (side == "target")
    assert drafted.finish.acceptance.drafts >= drafted.finish.acceptance.rounds - 2
    assert drafted.finish.acceptance.accepted_tokens > 5


def test_a_drafter_with_a_shorter_context_stops_drafting_and_nothing_else(cluster, tmp_path):
    short = cluster.drafter(copy_model(TARGET, tmp_path, config={"max_position_embeddings": 64}), private=True)
    options = {"seed": 1, "max_tokens": 150, "ignore_eos": True}
    drafted = cluster.client(drafter=short, num_speculative_tokens=4).complete(PROMPT, **options)
    assert drafted.token_ids == cluster.client().complete(PROMPT, **options).token_ids
    assert 35 < drafted.finish.acceptance.accepted_tokens < 64


def test_a_refusal_is_not_lost_when_it_meets_the_first_reply(stub, monkeypatch):
    replying, read, encode_proposal = asyncio.Event(), DraftServicer._read, wire.encode_proposal

    async def read_once_a_reply_is_leaving(self, requests, *arguments):
        async def timed():
            good, bad = await anext(requests), await anext(requests)
            yield good
            await replying.wait()
            yield bad

        await read(self, timed(), *arguments)

    monkeypatch.setattr(DraftServicer, "_read", read_once_a_reply_is_leaving)
    monkeypatch.setattr(wire, "encode_proposal", lambda *arguments: replying.set() or encode_proposal(*arguments))
    with pytest.raises(grpc.RpcError) as caught:
        list(stub.Propose(iter([opening(), round(), round([VOCAB])]), timeout=60))
    assert caught.value.code().name == "INVALID_ARGUMENT"


@pytest.mark.parametrize("prompt_length", [10, 50])
def test_a_long_rope_model_drafts_with_the_factors_that_its_target_has(cluster, tmp_path, prompt_length):
    model = make_model(tmp_path, "phi3", **LONGROPE, original_max_position_embeddings=40)
    target, drafter = cluster.target(model, private=True), cluster.drafter(model, private=True)
    client = cluster.client(target, drafter, num_speculative_tokens=3)
    result = client.complete(list(range(prompt_length)), temperature=0, max_tokens=25, ignore_eos=True)
    assert result.finish.acceptance.accepted_tokens == result.finish.acceptance.draft_tokens > 0
