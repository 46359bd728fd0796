"""A drafter that hangs, lags or sends nonsense costs only speed."""

import itertools
import threading
import time
from collections import namedtuple
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from draftwire.errors import ConfigError
from draftwire.info import PROTOCOL
from draftwire.v1 import common_pb2 as common
from draftwire.v1 import draft_pb2 as pb
from orchestrator.rounds import drafters as drafters_module
from target_service.forward_pass import ForwardPass
from tests.faults.streams import Stream, seeded_request
from tests.support.cluster import eventually, read_trace

REQUEST = seeded_request(1, 8, 30)
GOOD_INFO = pb.DraftInfoResponse(method="raw", protocol=PROTOCOL)

Round = namedtuple("Round", "sequence committed")


class RawDrafter:
    """Replies to each round with the messages or bytes that `answer(round, context)` lists, checked by nothing."""

    def __init__(self, answer, info):
        self.info = info
        self.asked = 0

        def propose(requests, context):
            lengths = {}
            for request in requests:
                lengths |= {each.sequence.sequence: len(each.sequence.opening.tokens) for each in request.opened}
                for sequence, count in zip(request.advanced, request.token_counts, strict=True):
                    lengths[sequence] += count
                for sequence in (sequence for ask in request.asks for sequence in ask.sequences):
                    self.asked += 1
                    yield from map(_serialized, answer(Round(sequence, lengths[sequence]), context))

        handlers = {
            "Info": grpc.unary_unary_rpc_method_handler(lambda request, context: _serialized(self.info)),
            "Propose": grpc.stream_stream_rpc_method_handler(propose, pb.ProposeRequest.FromString),
        }
        self.server = grpc.server(
            ThreadPoolExecutor(8), [grpc.method_handlers_generic_handler("draftwire.v1.Draft", handlers)]
        )
        self.address = f"127.0.0.1:{self.server.add_insecure_port('127.0.0.1:0')}"
        self.server.start()


def _serialized(message):
    return message if isinstance(message, bytes) else message.SerializeToString()


@pytest.fixture
def raw_drafter():
    made = []

    def make(answer, info=GOOD_INFO):
        made.append(RawDrafter(answer, info))
        return made[-1]

    yield make
    for drafter in made:
        drafter.server.stop(0)


def reply(round, tokens=(1,), parents=(-1,), chances=(0.5,), compute_ms=0, **fields):
    place = {"sequences": [round.sequence], "bases": [round.committed], "counts": [len(tokens)], **fields}
    trees = common.Trees(tokens=tokens, parents=parents, chances=chances, **place)
    return [pb.ProposeResponse(trees=trees, compute_ms=compute_ms)]


NONSENSE = {
    "silence": lambda round, context: [],
    "an error": lambda round, context: context.abort(grpc.StatusCode.INTERNAL, "broken"),
    "not a message": lambda round, context: [b"\xff\xff\xff"],
    "a token outside the vocabulary": lambda round, context: reply(round, tokens=[99999]),
    "a node that is its own parent": lambda round, context: reply(round, parents=[0]),
    "equal siblings": lambda round, context: reply(round, [1, 1], [-1, -1], [0.5, 0.5]),
    "a chance that is no number": lambda round, context: reply(round, chances=[float("nan")]),
    "too many nodes": lambda round, context: reply(round, [1] * 999, range(-1, 998), [1] * 999),
    "a base in the past": lambda round, context: reply(round, bases=[1]),
    "a base in the future": lambda round, context: reply(round, bases=[10**6]),
    "another sequence": lambda round, context: reply(round, sequences=[1]),
    "counts that do not add up": lambda round, context: reply(round, counts=[2]),
}


@pytest.fixture
def before_each_walk(monkeypatch):
    """Has the target call `hook(committed, tree)`, with which a test keeps it from outrunning a drafter."""
    walker = ForwardPass.walker

    def install(hook):
        def hooked(self):
            for sequence, tree in zip(self.decoding, self.trees.unpacked(), strict=True):
                hook(len(sequence.tokens), tree)
            return walker(self)

        monkeypatch.setattr(ForwardPass, "walker", hooked)

    return install


@pytest.mark.parametrize("kind", NONSENSE)
def test_nonsense_is_waited_for_once_and_changes_no_token(cluster, raw_drafter, before_each_walk, monkeypatch, kind):
    monkeypatch.setattr(drafters_module, "_RETRY_SECONDS", 600)
    drafter = raw_drafter(NONSENSE[kind])
    before_each_walk(lambda committed, tree: committed > 20 and eventually(lambda: drafter.asked))
    stream = Stream(cluster.client(drafter=drafter, num_speculative_tokens=2, draft_timeout=0.1), REQUEST)
    stream.assert_undisturbed(cluster.client())
    assert stream.chunks[-1].finish.acceptance.drafts == 0
    assert drafter.asked == 1


def test_a_stale_reply_does_not_hide_the_one_before_it(cluster, raw_drafter):
    drafter = raw_drafter(lambda round, context: reply(round) + reply(round, bases=[1]))
    stream = Stream(cluster.client(drafter=drafter, num_speculative_tokens=1), REQUEST).wait()
    assert stream.chunks[-1].finish.acceptance.drafts == drafter.asked > 20


BAD_INFOS = {
    "cannot be used": b"\xff\xff\xff",
    "not a known value": pb.DraftInfoResponse(hidden_state_indices={"rows": 7}, protocol=PROTOCOL),
    "must ascend": pb.DraftInfoResponse(
        model=common.ModelInfo(hidden_size=32, vocab_size=262),
        hidden_state_indices=common.HiddenStateIndices(layers=[3, 1], rows=2),
        protocol=PROTOCOL,
    ),
    f"speaks protocol 1, and this orchestrator {PROTOCOL}": pb.DraftInfoResponse(method="raw"),
    "speaks protocol 99": pb.DraftInfoResponse(method="raw", protocol=99),
}


@pytest.mark.parametrize("cause", BAD_INFOS)
def test_a_drafter_whose_info_is_nonsense_or_of_another_protocol_is_refused(cluster, raw_drafter, cause):
    drafter = raw_drafter(lambda round, context: reply(round))
    client = cluster.client(drafter=drafter, num_speculative_tokens=1)
    drafter.info = BAD_INFOS[cause]
    eventually(lambda: cause in client.info().drafters[0].problem)
    Stream(client, REQUEST).assert_undisturbed(cluster.client())
    assert drafter.asked == 0
    with pytest.raises(ConfigError, match=cause):
        cluster.client(drafter=drafter)


def test_speculation_resumes_in_mid_stream_when_a_late_drafter_catches_up(cluster, tmp_path, before_each_walk):
    caught_up, resumed = threading.Event(), threading.Event()

    def free_the_drafter_and_leave_it_time(committed, tree):
        if tree.tokens:
            resumed.set()
        if committed > 8 + 5:
            caught_up.set()
            resumed.wait(0.1)

    before_each_walk(free_the_drafter_and_leave_it_time)
    drafter = cluster.scripted(lambda tokens, budget: caught_up.wait(60) and [1])
    client = cluster.client(drafter=drafter, num_speculative_tokens=1, draft_timeout=0.2, trace=str(tmp_path / "trace"))
    Stream(client, seeded_request(2, 8, 200)).wait().assert_undisturbed(cluster.client())
    proposed = [bool(round["tokens"]) for round in read_trace(tmp_path / "trace")]
    assert not any(proposed[:5]) and any(proposed)


def test_a_stream_that_is_stuck_moves_to_another_drafter(cluster, raw_drafter, monkeypatch):
    monkeypatch.setattr(drafters_module, "_STUCK_SECONDS", 0)
    monkeypatch.setattr(drafters_module, "_RETRY_SECONDS", 0)
    first, drop_stuck = [], drafters_module.Drafters.drop_stuck

    def lose_patience_once(self, at_least):
        if first and self.are_awaited:  # and not in the loop of the reference
            monkeypatch.setattr(drafters_module.Drafters, "drop_stuck", drop_stuck)
            drop_stuck(self, at_least=0)

    monkeypatch.setattr(drafters_module.Drafters, "drop_stuck", lose_patience_once)

    def answer(name):
        def only_the_second_to_be_asked(round, context):
            first.append(name)
            return [] if name == first[0] else reply(round)

        return only_the_second_to_be_asked

    drafters = [raw_drafter(answer(name)) for name in "ab"]
    # Long enough that the router would send it back to where its prefix is.
    stream = Stream(
        cluster.client(drafter=drafters, num_speculative_tokens=1, draft_timeout=300), seeded_request(3, 100, 30)
    )
    stream.assert_undisturbed(cluster.client())
    assert first.count(first[0]) == 1 and stream.chunks[-1].finish.acceptance.drafts > 20


def test_a_drafter_that_is_often_late_changes_no_token(cluster):
    delays = itertools.cycle([0, 0, 0.03])
    drafter = cluster.scripted(lambda tokens, budget: time.sleep(next(delays)) or tokens[-2:])
    client = cluster.client(drafter=drafter, num_speculative_tokens=2, draft_timeout=0.01)
    Stream(client, seeded_request(4, 8, 100)).assert_undisturbed(cluster.client())


def test_a_request_that_two_drafters_die_of_goes_on_without_one(cluster, raw_drafter, monkeypatch):
    monkeypatch.setattr(drafters_module, "_RETRY_SECONDS", 0)
    drafters = [raw_drafter(lambda round, context: context.abort(grpc.StatusCode.UNAVAILABLE, "gone")) for _ in "abc"]
    stream = Stream(cluster.client(drafter=drafters, num_speculative_tokens=1), seeded_request(5, 8, 200))
    stream.assert_undisturbed(cluster.client())
    assert sum(drafter.asked for drafter in drafters) == 2


@pytest.mark.parametrize("flags", [{}, {"draft_ahead": False}, {"draft_ahead": True}], ids=str)
def test_a_drafter_that_never_answers_is_asked_once_for_each_planned_request(
    cluster, raw_drafter, before_each_walk, flags
):
    drafter = raw_drafter(NONSENSE["silence"])
    client = cluster.client(drafter=drafter, **flags)
    before_each_walk(lambda committed, tree: committed > 100 and not drafter.asked and time.sleep(0.1))
    streams = [Stream(client, seeded_request(seed, 8, 200)) for seed in range(2)]  # well past the first limit
    for stream in streams:
        stream.wait().assert_undisturbed(cluster.client())
    assert 1 <= drafter.asked <= 2


@pytest.mark.parametrize("claim", [1e300, float("nan"), -1])
def test_a_drafters_own_time_counts_only_as_far_as_it_can_be_true(cluster, raw_drafter, tmp_path, claim):
    drafter = raw_drafter(lambda round, context: reply(round, compute_ms=claim))
    Stream(cluster.client(drafter=drafter, num_speculative_tokens=1, trace=str(tmp_path / "trace")), REQUEST).wait()
    lines = [line for line in read_trace(tmp_path / "trace") if line["tokens"]]
    assert len(lines) > 20 and all(0 <= line["drafter_ms"] <= line["draft_ms"] + line["verify_ms"] for line in lines)


def test_a_long_draft_timeout_is_waited_out(cluster, gate, monkeypatch):
    monkeypatch.setattr(drafters_module, "_STUCK_SECONDS", 0)
    stream = Stream(cluster.client(**gate.flags), REQUEST)
    gate.wait()
    time.sleep(0.3)
    assert len(stream.tokens) == 1
    gate.opened.set()
    stream.assert_undisturbed(cluster.client())
