"""What shares a loop, a drafter or a target, and what leaves them."""

import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from draftwire.client import Client
from draftwire.errors import ConfigError, DraftwireError
from draftwire.info import PROTOCOL
from draftwire.wire import common
from draftwire.wire import target as target_wire
from orchestrator.planning.planner import Planner
from orchestrator.rounds import drafters as drafters_module
from orchestrator.rounds import table
from target_service.verifier import Verifier
from tests.faults.programs import is_serving
from tests.faults.streams import Stream, seeded_request
from tests.support.cluster import drafter_load, eventually, is_empty, target_load


def with_options(request, **options):
    return request[0], request[1] | options


def acceptance_of(stream):
    return stream.wait().chunks[-1].finish.acceptance


@pytest.fixture
def held(cluster):
    """A drafter that proposes nothing, and only once its event is set."""
    released = threading.Event()
    drafter = cluster.scripted(lambda tokens, budget: released.wait(300) and [])
    drafter.release = released.set
    yield drafter
    released.set()


@pytest.mark.parametrize("flags", [{}, {"draft_ahead": True}], ids=str)
def test_fixed_plain_and_planned_requests_share_one_loop(cluster, brake, monkeypatch, flags):
    callers, receive = set(), Verifier.receive
    client, reference = cluster.client(drafter=cluster.drafter(), **flags), cluster.client()
    monkeypatch.setattr(Verifier, "receive", lambda self, *message: callers.add(message[0]) or receive(self, *message))
    lengths = (3, 1, 0, None, None)
    requests = [with_options(seeded_request(n, 8, 41), num_speculative_tokens=k) for n, k in enumerate(lengths)]
    streams = [Stream(client, request) for request in requests]
    eventually(lambda: all(stream.chunks for stream in streams))
    assert len(callers) == 1
    brake.release()

    three, one, plain, *_ = map(acceptance_of, streams)
    assert (three.rounds, three.accepted_tokens, one.rounds, one.accepted_tokens) == (11, 30, 21, 20)
    assert (plain.rounds, plain.draft_tokens) == (41, 0)
    for stream in streams:
        stream.assert_undisturbed(reference)


def test_a_request_that_waits_for_its_drafter_holds_up_no_other(cluster, held):
    client = cluster.client(drafter=held, num_speculative_tokens=1, draft_timeout=300)
    waiting = Stream(client, seeded_request(1, 8, 10))
    eventually(lambda: waiting.chunks)
    Stream(client, with_options(seeded_request(2, 8, 200), num_speculative_tokens=0)).assert_undisturbed(client)
    assert len(waiting.tokens) == 1
    held.release()
    waiting.assert_undisturbed(cluster.client())


def test_two_drafters_serve_one_target_and_one_takes_over_from_the_other(cluster, brake, monkeypatch):
    monkeypatch.setattr(drafters_module, "_RETRY_SECONDS", 0)
    drafters = [cluster.drafter(private=True) for _ in range(2)]
    client = cluster.client(drafter=drafters, num_speculative_tokens=2)
    streams = [Stream(client, seeded_request(seed, 8, 91)) for seed in range(4)]
    eventually(lambda: [drafter_load(each).open_sequences for each in drafters] == [2, 2])
    drafters[0].stop()
    brake.release()
    assert all(acceptance_of(stream).accepted_tokens > 50 for stream in streams)
    for stream in streams:
        stream.assert_undisturbed(cluster.client())
    eventually(lambda: is_empty(drafter_load(drafters[1])))


def test_orchestrators_with_different_plans_share_a_target_and_a_drafter(cluster):
    target, drafter = cluster.target(), cluster.drafter()
    plans = {"num_speculative_tokens": 3}, {"num_speculative_tokens": 0}, {}, {"draft_ahead": True}
    clients = [cluster.client(target, drafter, **flags) for flags in plans]
    streams = [Stream(clients[seed % 4], seeded_request(seed, 20, 41)) for seed in range(8)]
    assert [acceptance_of(stream).accepted_tokens for stream in streams[:2]] == [30, 0]
    for stream in streams:
        stream.assert_undisturbed(clients[1])
    eventually(lambda: is_empty(target_load(target)) and is_empty(drafter_load(drafter)))


def test_a_quiet_server_sends_each_round_by_itself(cluster):
    chunks = list(cluster.client().generate("Hi", n=8, max_tokens=20, ignore_eos=True))
    assert [len(chunk.token_ids) for chunk in chunks] == [1] * 160


def test_paced_chunks_hold_several_rounds_and_end_at_a_stop_string(cluster, monkeypatch):
    letters = {"seed": 1, "logit_bias": dict.fromkeys(range(65, 123), 100), "max_tokens": 200, "logprobs": 1}
    plain = cluster.client()
    text = plain.complete("Hi", **letters).text
    expected = plain.complete("Hi", stop=text[100:106], **letters)
    monkeypatch.setattr(table, "_UNPACED_SEQUENCES", 0)
    monkeypatch.setattr(table, "_PACE_SECONDS", 600)
    monkeypatch.setattr(table, "_SLOWEST_PACE_SECONDS", 600)
    client = cluster.client(drafter=cluster.drafter(), num_speculative_tokens=3)
    chunks = list(client.generate("Hi", stop=text[100:106], **letters))

    assert len(chunks) <= 2 and "".join(chunk.text for chunk in chunks) == expected.text == text[:100]
    assert [token for chunk in chunks for token in chunk.token_ids] == expected.token_ids
    assert [entry for chunk in chunks for entry in chunk.logprobs] == expected.logprobs
    finish = chunks[-1].finish
    assert (finish.reason, finish.usage.completion_tokens, finish.acceptance.rounds) == ("stop", 106, 28)
    assert client.info().generated_tokens == 106


@pytest.mark.parametrize("role", ["target", "drafter"])
def test_a_draining_service_finishes_its_sequences_and_gets_no_new_one(cluster, brake, role):
    services = [getattr(cluster, role)(private=True, drain_seconds=100) for _ in range(2)]
    load = {"target": target_load, "drafter": drafter_load}[role]
    client = cluster.client(**{"drafter": cluster.drafter(), role: services}, num_speculative_tokens=1)
    first = Stream(client, seeded_request(1, 8, 61))
    eventually(lambda: first.chunks and any(load(each).open_sequences for each in services))
    staying, leaving = sorted(services, key=lambda each: load(each).open_sequences)
    with ThreadPoolExecutor(1) as pool:
        stopped = pool.submit(leaving.stop)
        eventually(lambda: not is_serving(leaving.address))
        later = [Stream(client, seeded_request(seed, 8, 30)) for seed in range(3)]
        eventually(lambda: all(stream.chunks for stream in later))
        assert not stopped.done() and (role == "drafter" or load(staying).open_sequences == 3)
        brake.release()
        stopped.result()  # long before its time is up
    assert acceptance_of(first).accepted_tokens == 30
    for stream in (first, *later):
        stream.assert_undisturbed(cluster.client())


def test_a_target_of_another_protocol_is_refused_by_name(cluster, monkeypatch):
    target, encode = cluster.target(), target_wire.encode_info
    monkeypatch.setattr(target_wire, "encode_info", lambda info: encode(replace(info, protocol=0)))
    with pytest.raises(ConfigError, match=f"{target.address} is refused: it speaks protocol 1, .* {PROTOCOL}"):
        cluster.orchestrator(target)


def test_an_opening_that_cannot_be_encoded_fails_alone(cluster, held, monkeypatch):
    server = cluster.orchestrator(drafter=held, num_speculative_tokens=1, draft_timeout=300)
    client, encode = Client(server.address), common.encode_opening
    neighbour = Stream(client, seeded_request(1, 8, 10))
    eventually(lambda: neighbour.chunks)
    monkeypatch.setattr(common, "encode_opening", lambda opening: encode(opening) if opening.tokens[1:] else 1 / 0)
    with pytest.raises(DraftwireError, match="internal"):
        client.complete([1], timeout=60)
    held.release()
    neighbour.assert_undisturbed(cluster.client())
    assert client.info().target_failovers == 0
    eventually(lambda: is_empty(target_load(cluster.target())))


def test_a_fault_in_the_loop_is_logged_and_loses_no_token(cluster, monkeypatch, caplog):
    faults, observe = [ZeroDivisionError], Planner.observe

    def observe_but_once(self, *arguments, **options):
        if faults:
            raise faults.pop()
        observe(self, *arguments, **options)

    monkeypatch.setattr(Planner, "observe", observe_but_once)
    Stream(cluster.client(), seeded_request(1, 8, 30)).wait().assert_undisturbed(cluster.client())
    assert "ZeroDivisionError" in caplog.text
