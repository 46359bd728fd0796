"""No request keeps the turns from the others, and one that gives them up goes on with the same tokens."""

import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from draftwire.client import Client, Completion
from draftwire.v1 import generation_pb2 as pb
from draftwire.v1.generation_pb2_grpc import GenerationStub
from draftwire.wire.generation import decode_chunk
from orchestrator import request_run
from tests.support.cluster import drafter_load, eventually, is_empty, target_load

SMALL_WINDOW = [("grpc.http2.lookahead_bytes", 1024), ("grpc.http2.bdp_probe", 0)]


def outputs(chunks, n):
    chunks = list(chunks)
    return [(each.token_ids, each.text, each.logprobs) for each in (Completion.join(chunks, i) for i in range(n))]


def test_a_client_that_stops_reading_gives_up_its_turns_and_later_gets_the_same_tokens(cluster, monkeypatch):
    monkeypatch.setattr(request_run, "_BUFFERED_CHUNKS", 16)
    target, drafter = cluster.target(private=True), cluster.drafter("suffix", private=True)
    server = cluster.orchestrator(target, drafter, max_num_seqs=8, max_num_queued=120, num_speculative_tokens=2)
    client, options = Client(server.address), {"max_tokens": 3, "ignore_eos": True, "n": 128}
    with grpc.insecure_channel(server.address, SMALL_WINDOW) as channel:
        request = pb.GenerateRequest(text="Hi", sampling={"logprobs": 20, "seed": 1}, **options)
        first = next(stalled := GenerationStub(channel).Generate(request))
        eventually(lambda: client.info().running == client.info().waiting == 0)
        eventually(lambda: is_empty(target_load(target)) and is_empty(drafter_load(drafter)))
        assert client.info().generated_tokens < 128 * 3
        # This one needs all the turns and the whole queue.
        expected = outputs(client.generate("Hi", logprobs=20, seed=1, **options), 128)
        assert outputs(map(decode_chunk, [first, *stalled]), 128) == expected


def test_one_that_never_reads_again_is_ended(cluster, monkeypatch):
    monkeypatch.setattr(request_run, "_BUFFERED_CHUNKS", 4)
    monkeypatch.setattr(request_run, "_STALL_SECONDS", 0.1)
    ended, end = threading.Event(), request_run.RequestRun._ended
    monkeypatch.setattr(request_run.RequestRun, "_ended", lambda run, task: (end(run, task), ended.set()))
    with grpc.insecure_channel(cluster.orchestrator().address, SMALL_WINDOW) as channel:
        request = pb.GenerateRequest(text="Hi", ignore_eos=True, sampling={"logprobs": 20})
        stalled = GenerationStub(channel).Generate(request)
        assert ended.wait(120)
        with pytest.raises(grpc.RpcError, match="read nothing"):
            list(stalled)


def test_a_newcomer_does_not_wait_for_another_requests_choices_to_finish(cluster, gate, brake):
    client = cluster.client(max_num_seqs=2, **gate.flags)
    options = {"seed": 1, "n": 3, "max_tokens": 50, "ignore_eos": True, "repetition_penalty": 1.2, "logprobs": 1}
    with ThreadPoolExecutor(2) as threads:
        many = threads.submit(outputs, client.generate("Hi", timeout=120, **options), 3)
        eventually(lambda: (client.info().running, client.info().waiting) == (2, 1))
        newcomer = threads.submit(client.complete, "Hello", max_tokens=2, timeout=120)
        eventually(lambda: client.info().waiting == 2)
        gate.opened.set()
        assert newcomer.result().finish  # while the brake keeps the others from finishing
        brake.release()
        assert many.result() == outputs(cluster.client().generate("Hi", **options), 3)
