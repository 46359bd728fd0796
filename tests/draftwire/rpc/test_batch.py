"""The Batch service, through its generated stubs, and the order in which its messages leave."""

import asyncio
from collections import defaultdict

import grpc
import pytest

from draftwire.rpc.batch.interleaving import BULK_BYTES, Interleaver
from draftwire.rpc.outbox import Outbox
from draftwire.v1 import batch_pb2 as pb
from draftwire.v1 import target_pb2
from draftwire.v1.batch_pb2_grpc import BatchStub
from tests.support.cluster import eventually, is_empty, target_load
from tests.target_service.test_server import GREEDY, PROMPT, opening, round


def sending(messages, **signals):
    data = [message if isinstance(message, bytes) else message.SerializeToString() for _, message in messages]
    return pb.CarryRequest(streams=[stream for stream, _ in messages], messages=data, **signals)


def starts(*streams):
    return [pb.StreamStart(stream=stream) for stream in streams]


@pytest.fixture
def carry(cluster):
    def call(*requests):
        tokens, endings = defaultdict(list), {}
        for response in BatchStub(channel).Carry(iter(requests), timeout=30):
            for stream, data in zip(response.streams, response.messages, strict=True):
                tokens[stream] += target_pb2.VerifyResponse.FromString(data).result.tokens
            endings |= {end.stream: (end.status, end.details) for end in response.ended}
        return tokens, endings

    target = cluster.target(enable_prefix_caching=False)
    with grpc.insecure_channel(target.address) as channel:
        yield call
    eventually(lambda: is_empty(target_load(target)))


def test_a_bad_stream_ends_alone_with_its_cause(carry):
    messages = [(7, opening()), (8, b"\xff"), (9, opening()), (7, round()), (9, round(committed=1)), (5, round())]
    later = sending([(7, round(GREEDY[1:2], [-1], len(PROMPT) + 1))])
    tokens, endings = carry(sending(messages, started=starts(7, 8, 9)), later)
    assert tokens == {7: GREEDY[:3]}
    assert endings[7] == ("OK", "")
    assert endings[8] == ("INVALID_ARGUMENT", "a message is not a VerifyRequest")
    assert endings[9][0] == "FAILED_PRECONDITION"


def test_a_cancelled_stream_gets_no_ending(carry):
    messages = [(1, opening()), (2, opening()), (2, round())]
    tokens, endings = carry(sending(messages, started=starts(1, 2), closed=[2], cancelled=[1]))
    assert (tokens, endings) == ({2: GREEDY[:1]}, {2: ("OK", "")})


@pytest.mark.parametrize(
    ("request_", "cause"),
    [
        (pb.CarryRequest(started=starts(1, 1)), "stream 1 is already open"),
        (pb.CarryRequest(started=starts(1), streams=[1]), "each message must have its stream"),
    ],
)
def test_a_malformed_batch_is_refused(carry, request_, cause):
    with pytest.raises(grpc.RpcError, match=cause):
        carry(request_)


def test_small_messages_overtake_other_streams_bulky_ones_and_never_their_own():
    bulk = bytes(BULK_BYTES)

    async def batches():
        interleaver = Interleaver()
        for stream, items in enumerate([[bulk, bulk, b"last"], [b"a", b"b"], [b"c"]]):
            outbox = Outbox()
            for item in items:
                outbox.put(item)
            interleaver.notice(stream, outbox)
        interleaver.close()
        return [batch async for batch in interleaver]

    assert asyncio.run(batches()) == [[(1, b"a"), (1, b"b"), (2, b"c")], [(0, bulk)], [(0, bulk)], [(0, b"last")]]
