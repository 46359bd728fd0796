"""No client shuts out another by holding connections, or by sending its request slowly."""

import json
import subprocess
import sys
from contextlib import suppress

import httpx
import pytest

from draftwire import limits
from draftwire.client import Client
from draftwire.errors import OverloadedError
from draftwire.rpc import serving
from orchestrator.api import http_server
from tests.faults.programs import is_serving
from tests.support.cluster import ANY_PORT, eventually
from tests.support.raw_clients import STRANGER, Sockets, is_closed, post_headers, status_on

HEALTH = b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n"


def padded(size, **fields):
    return json.dumps({"prompt": "Hi", "max_tokens": 4, "ignore_eos": True, **fields}).encode().ljust(size)


def post(server, body):
    return httpx.post(f"{server.url}/v1/completions", content=body, timeout=60)


@pytest.fixture
def few_connections(monkeypatch):
    monkeypatch.setattr(limits, "HEADER_SECONDS", 300)
    monkeypatch.setattr(http_server, "share_of_open_files", lambda share: 10)


@pytest.mark.parametrize("sent", [b"", HEALTH[:20], post_headers(100)], ids=["nothing", "half a header", "no body"])
def test_a_flood_of_idle_connections_displaces_only_its_own(cluster, few_connections, sent):
    server = cluster.orchestrator(http=ANY_PORT)
    with Sockets(server.url) as sockets:
        earlier = sockets.connect()
        flood = [sockets.connect(sent, STRANGER) for _ in range(40)]
        eventually(lambda: sum(map(is_closed, flood)) == 31)
        earlier.sendall(HEALTH)
        assert status_on(earlier) == status_on(sockets.connect(HEALTH)) == 200


def test_a_flood_displaces_no_request_from_its_own_address(cluster, few_connections, gate):
    server, body = cluster.orchestrator(http=ANY_PORT, **gate.flags), padded(0)
    with Sockets(server.url) as sockets:
        running = sockets.connect(post_headers(len(body)) + body)
        gate.wait()
        flood = [sockets.connect() for _ in range(40)]
        eventually(lambda: sum(map(is_closed, flood)) == 31)
        gate.opened.set()
        assert status_on(running) == status_on(sockets.connect(HEALTH)) == 200


def test_headers_have_a_deadline_which_a_trickle_does_not_move(cluster, monkeypatch, gate):
    server, body = cluster.orchestrator(http=ANY_PORT, **gate.flags), padded(0)
    monkeypatch.setattr(limits, "HEADER_SECONDS", 2)
    with Sockets(server.url) as sockets:
        running = sockets.connect(post_headers(len(body)) + body)
        kept, reused = sockets.connect(HEALTH), sockets.connect(HEALTH)
        assert status_on(kept) == status_on(reused) == 200
        silent = sockets.connect()
        reused.sendall(b"GET /")

        def trickle():
            with suppress(ConnectionError):
                reused.sendall(b"a")
            return is_closed(reused)

        eventually(lambda: trickle() and is_closed(silent), 30)
        gate.opened.set()
        assert not is_closed(kept) and status_on(running) == 200


def test_silent_connections_to_grpc_are_few_and_brief(cluster, monkeypatch):
    monkeypatch.setattr(serving, "share_of_open_files", lambda share: 5)
    monkeypatch.setattr(limits, "HEADER_SECONDS", 300)
    patient = cluster.orchestrator()
    with Sockets(patient.address) as sockets, Client(patient.address) as earlier:
        earlier.info()
        flood = [sockets.connect(source=STRANGER) for _ in range(20)]
        eventually(lambda: sum(map(is_closed, flood)) >= 15)
        assert earlier.complete("Hi", max_tokens=2, ignore_eos=True).token_ids

    monkeypatch.setattr(limits, "HEADER_SECONDS", 0.3)
    hasty = cluster.orchestrator()
    with Sockets(hasty.address) as sockets:
        flood = [sockets.connect(source=STRANGER) for _ in range(20)]
        eventually(lambda: all(map(is_closed, flood)) and is_serving(hasty.address), 30)


def test_a_low_limit_on_open_files_is_raised():
    program = """
import resource
from draftwire.process.open_files import raise_open_files_limit, share_of_open_files
resource.setrlimit(resource.RLIMIT_NOFILE, (256, 1000))
raise_open_files_limit()
print(share_of_open_files(1 / 2))
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "500\n"


@pytest.mark.parametrize("route", ["/v1/completions", "/tokenize"])
def test_a_body_has_a_deadline(cluster, monkeypatch, route):
    monkeypatch.setattr(limits, "BODY_SECONDS", 0.1)
    with Sockets(cluster.orchestrator(http=ANY_PORT).url) as sockets:
        assert status_on(sockets.connect(post_headers(100, route) + b"{")) == 408


@pytest.mark.parametrize("source", [STRANGER, "127.0.0.1"])
def test_slow_bodies_give_way_to_one_that_arrives(cluster, monkeypatch, source):
    monkeypatch.setattr(limits, "MAX_HELD_BODY_BYTES", 10_000)
    server, body = cluster.orchestrator(http=ANY_PORT), padded(1001)
    with Sockets(server.url) as sockets:
        slow = [sockets.connect(post_headers(1001) + body[:1000], source) for _ in range(12)]
        assert [status_on(each) for each in slow[:7]] == [429] * 7  # one client gets half of the budget
        assert post(server, padded(3000)).status_code == 200
        slow[-1].sendall(body[1000:])
        assert status_on(slow[-1]) == 200
    eventually(lambda: post(server, padded(5000)).status_code == 200, 30)  # all of it was given back


def test_waiting_requests_count_against_their_own_client_on_either_api(cluster, monkeypatch, gate):
    monkeypatch.setattr(limits, "MAX_HELD_BODY_BYTES", 10_000)
    server = cluster.orchestrator(http=ANY_PORT, **gate.flags)
    with Sockets(server.url) as sockets:
        waiting = sockets.connect(post_headers(5000) + padded(5000))
        gate.wait()
        assert post(server, padded(100, max_tokens=1)).status_code == 429
        with pytest.raises(OverloadedError, match="request bodies"):
            Client(server.address).complete("Hi", max_tokens=1)
        assert status_on(sockets.connect(post_headers(2000) + padded(2000, max_tokens=1), STRANGER)) == 200
        gate.opened.set()
        assert status_on(waiting) == 200
