"""Pools of replicas: who is in them, who gets a stream, and what happens when one goes."""

import asyncio
import json
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import httpx
import pytest

from draftwire.client import Chat, Client, Completion, Tool
from draftwire.errors import DeadlineError, DraftwireError, UnavailableError
from orchestrator import orchestrator as orchestrator_module
from orchestrator.replicas import pool as replicas
from tests.faults.programs import is_serving
from tests.faults.streams import Stream, seeded_request
from tests.support.cluster import ANY_PORT, drafter_load, eventually, is_empty, target_load
from tests.support.ports import free_address, free_port

REQUEST = seeded_request(1, 40, 30)


def in_use(client):
    return {replica.address for replica in client.info().targets if not replica.problem}


def open_streams(targets):
    return [target_load(target).open_sequences for target in targets]


@pytest.fixture
def pair(cluster):
    targets = [cluster.target(), cluster.target(max_num_seqs=63)]
    eventually(lambda: not any(open_streams(targets)))  # an earlier test's would count as load
    return targets


@pytest.fixture
def records(monkeypatch):
    """The addresses that targets.test resolves to. With none, it does not resolve."""
    hosts, resolve = [], socket.getaddrinfo

    def getaddrinfo(host, *arguments, **options):
        if host == "targets.test" and not hosts:
            raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")
        names = list(hosts) if host == "targets.test" else [host]
        return [record for name in names for record in resolve(name, *arguments, **options)]

    monkeypatch.setattr(socket, "getaddrinfo", getaddrinfo)
    monkeypatch.setattr(replicas, "_RESOLVE_SECONDS", 0.05)
    return hosts


def test_streams_are_spread_by_load(cluster, pair, gate):
    client = cluster.client(pair, **gate.flags)
    streams = [Stream(client, seeded_request(seed, 40, 5)) for seed in range(4)]
    eventually(lambda: open_streams(pair) == [2, 2])
    gate.opened.set()
    assert all(stream.wait().error is None for stream in streams)


def test_a_tie_goes_to_the_replica_that_is_named_first_though_it_resolves_last(cluster, pair, gate, monkeypatch):
    resolve, resolved = replicas._resolve, asyncio.Event()

    async def second_first(name):
        if str(name) == pair[0].address:
            await resolved.wait()
        resolved.set()
        return await resolve(name)

    monkeypatch.setattr(replicas, "_resolve", second_first)
    stream = Stream(cluster.client(pair, **gate.flags), REQUEST)
    eventually(lambda: any(open_streams(pair)))
    assert open_streams(pair) == [1, 0]
    gate.opened.set()
    assert stream.wait().error is None


def test_a_shared_prefix_goes_to_the_replica_that_has_it_until_that_one_is_busy(cluster, pair, gate):
    client = cluster.client(pair, **gate.flags)
    streams = []
    for expected in ([0, 1], [0, 2], [0, 3], [1, 3]):
        streams.append(Stream(client, seeded_request(77, 100, 5)))
        eventually(lambda: streams[-1].chunks)
        assert sorted(open_streams(pair)) == expected
    gate.opened.set()
    assert [stream.wait().chunks[-1].finish.usage.cached_tokens > 0 for stream in streams[1:]] == [True, True, False]


def test_replicas_join_and_leave_by_dns_while_serving(cluster, records, gate):
    port = free_port()
    first, second = (cluster.target(private=True, listen=f"127.0.0.{host}:{port}") for host in (2, 3))
    records[:] = ["127.0.0.2"]
    client = cluster.client(f"targets.test:{port}", **gate.flags)
    stream = Stream(client, REQUEST)
    gate.wait()

    records[:] = ["127.0.0.3"]
    eventually(lambda: second.address in in_use(client))
    later = Stream(client, REQUEST)
    eventually(lambda: open_streams([first, second]) == [1, 1])
    gate.opened.set()
    for each in (stream, later):
        each.assert_undisturbed(cluster.client())
    eventually(lambda: [replica.address for replica in client.info().targets] == [second.address])


def test_a_failing_resolver_removes_no_replica(cluster, records, caplog):
    records[:] = ["127.0.0.1"]
    client = cluster.client(cluster.target().address.replace("127.0.0.1", "targets.test"))
    records.clear()
    eventually(lambda: "does not resolve" in caplog.text)
    Stream(client, REQUEST).assert_undisturbed(cluster.client())


def test_a_replica_with_two_names_stays_while_either_lists_it(cluster, records):
    records[:] = ["127.0.0.1"]
    address = cluster.target().address
    client = cluster.client([address.replace("127.0.0.1", "targets.test"), address], startup_timeout=600)
    assert in_use(client) == {address}
    records[:] = ["127.0.0.4"]
    eventually(lambda: len(client.info().targets) == 2)
    Stream(client, REQUEST).assert_undisturbed(cluster.client())


def test_a_stream_moves_to_the_other_target_when_its_own_stops(cluster, gate):
    targets = [cluster.target(private=True), cluster.target(private=True)]
    stream = Stream(cluster.client(targets, **gate.flags), REQUEST)
    gate.wait()
    targets[open_streams(targets).index(1)].stop()
    gate.opened.set()
    stream.assert_undisturbed(cluster.client())


def test_a_bad_word_that_one_target_began_is_not_finished_by_the_next(cluster, gate):
    options = {"temperature": 0, "max_tokens": 4, "bad_words": ["aa"]}
    request = "Hi", options | {"allowed_token_ids": list(b"ab"), "logit_bias": {ord("a"): 100}}
    targets = [cluster.target(private=True), cluster.target(private=True)]
    stream = Stream(cluster.client(targets, **gate.flags), request)
    gate.wait()
    eventually(lambda: stream.tokens == list(b"a"))
    targets[open_streams(targets).index(1)].stop()
    gate.opened.set()
    assert bytes(stream.wait().tokens) == b"abab"


def test_with_no_target_clients_get_503_and_health_follows(cluster, monkeypatch):
    monkeypatch.setattr(orchestrator_module, "_ADMISSION_SECONDS", 0.1)
    target = cluster.target(private=True)
    server = cluster.orchestrator(target, http=ANY_PORT)
    target.stop()
    eventually(lambda: not is_serving(server.address))
    assert httpx.get(f"{server.url}/health", timeout=60).status_code == 503
    response = httpx.post(f"{server.url}/v1/completions", json={"prompt": "Hello"}, timeout=60)
    assert response.status_code == 503 and target.address in response.text

    cluster.target(private=True, listen=target.address)
    eventually(lambda: is_serving(server.address))
    assert httpx.post(f"{server.url}/v1/completions", json={"prompt": "Hello"}, timeout=60).status_code == 200


def test_the_orchestrator_may_start_first_and_the_drafter_last(cluster, caplog):
    target, drafter = free_address(), free_address()
    with ThreadPoolExecutor(1) as pool:
        starting = pool.submit(cluster.client, target, drafter, startup_timeout=0, num_speculative_tokens=2)
        eventually(lambda: f"target {target} is not available, retrying" in caplog.text)
        cluster.target(private=True, listen=target)
        client = starting.result()
    assert Stream(client, REQUEST).wait().chunks[-1].finish.acceptance.drafts == 0
    cluster.drafter(private=True, listen=drafter)
    eventually(lambda: Stream(client, REQUEST).wait().chunks[-1].finish.acceptance.drafts)


@pytest.mark.parametrize("ending", ["deadline", "cancellation"])
def test_a_clients_deadline_or_cancellation_reaches_both_services(cluster, ending):
    target, drafter = cluster.target(), cluster.drafter()
    client = cluster.client(target, drafter, num_speculative_tokens=1)

    def ends_on_both(timeout):
        on_both = False
        chunks = client.generate("Hello", max_tokens=2000, ignore_eos=True, n=32, timeout=timeout)
        with pytest.raises(DeadlineError) if timeout else closing(chunks):
            for _ in chunks:
                on_both = on_both or (target_load(target).open_sequences and drafter_load(drafter).open_sequences)
                if on_both and not timeout:
                    break
        return on_both

    # On a busy machine, a short deadline passes before the streams have opened.
    assert any(map(ends_on_both, (1, 4, 16, 64) if ending == "deadline" else [None]))
    eventually(lambda: is_empty(target_load(target)) and is_empty(drafter_load(drafter)))
    assert client.info().acceptance.rounds < 32 * 1000


def test_a_draining_orchestrator_refuses_new_requests_and_finishes_open_ones(cluster, gate):
    probes = free_address()
    server = cluster.orchestrator(http=ANY_PORT, health_listen=probes, drain_seconds=60, **gate.flags)
    body = {"prompt": "Hello", "max_tokens": 10, "ignore_eos": True}
    with ThreadPoolExecutor(2) as pool:
        stream = Stream(Client(server.address), REQUEST)
        posted = pool.submit(httpx.post, f"{server.url}/v1/completions", json=body, timeout=60)
        eventually(lambda: open_streams([cluster.target()]) == [2])
        pool.submit(server.stop)
        eventually(lambda: not is_serving(probes))
        eventually(lambda: isinstance(error_of_info(server.address), UnavailableError))
        gate.opened.set()
        assert posted.result().json()["usage"]["completion_tokens"] == 10
    stream.assert_undisturbed(cluster.client())


def test_a_drain_that_runs_out_of_time_ends_streams_as_unavailable(cluster, gate):
    server = cluster.orchestrator(http=ANY_PORT, drain_seconds=0.1, **gate.flags)
    stream = Stream(Client(server.address), REQUEST)
    url, body = f"{server.url}/v1/completions", {"prompt": "Hello", "ignore_eos": True}
    with ThreadPoolExecutor(1) as pool, httpx.stream("POST", url, json=body | {"stream": True}, timeout=60) as streamed:
        posted = pool.submit(httpx.post, url, json=body, timeout=60)
        eventually(lambda: open_streams([cluster.target()]) == [3])
        server.stop()
        *_, error, done = filter(None, streamed.iter_lines())
    assert json.loads(error.removeprefix("data: "))["error"]["code"] == "service_unavailable" and done == "data: [DONE]"
    assert isinstance(stream.wait().error, UnavailableError)
    assert posted.result().status_code == 503
    eventually(lambda: is_empty(target_load(cluster.target())))


def error_of_info(address):
    try:
        with Client(address) as client:
            client.info()
    except DraftwireError as error:
        return error
    return None


def test_a_forced_call_with_a_scored_prompt_resumes_on_another_target(cluster, gate):
    chat = Chat([{"role": "user", "content": "Hi"}], tools=[Tool("time")], tool_choice="required")
    options = {"seed": 1, "max_tokens": 60, "prompt_logprobs": 1, "cache_salt": "a"}
    targets = [cluster.target(private=True), cluster.target(private=True)]
    chunks = cluster.client(targets, **gate.flags).generate(chat, **options)
    first = next(chunks)
    gate.wait()
    targets[open_streams(targets).index(1)].stop()
    gate.opened.set()
    resumed, expected = Completion.join([first, *chunks]), cluster.client().complete(chat, **options)
    assert (resumed.token_ids, resumed.prompt_logprobs[1:]) == (expected.token_ids, expected.prompt_logprobs[1:])
    assert resumed.calls[0].name == "time"
