"""Clients that hold something and do nothing with it. Each case's outcome is what a new client then gets."""

import json
import socket
import ssl
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import httpx
import psutil

from benchmarks.isolation.case import Case, Servers
from benchmarks.programs import Programs
from draftwire.client import Client
from tests.support.ports import free_address
from tests.support.raw_clients import STRANGER, Sockets, post_headers, status_on

_MAKE_CERTIFICATES = Path(__file__).parents[2] / "deploy/make-certificates.sh"
_SHORT = json.dumps({"prompt": "Hi", "max_tokens": 1}).encode()
_BODY_BYTES = 4_000_000
_STALL_SECONDS = 40  # in which its buffers fill


def cases(servers: Servers) -> Iterator[Case]:
    def over_grpc() -> str:
        with Client(servers.grpc) as client:
            client.complete("Hi", max_tokens=1)
        return "OK"

    def idle(count: int, address: str, request: Callable[[], str]) -> str:
        with Sockets(address) as sockets:
            for _ in range(count):
                sockets.connect(source=STRANGER)
            return servers.bystander.newcomer(request)

    over_http = partial(servers.post, "/v1/completions", _SHORT)
    scrape = partial(_get, f"http://{servers.metrics}/metrics")
    yield Case("1,100 idle connections to HTTP", partial(idle, 1100, servers.http, over_http), "200")
    yield Case("6,000 idle connections to HTTP", partial(idle, 6000, servers.http, over_http), "200")
    yield Case("1,100 idle connections to gRPC", partial(idle, 1100, servers.grpc, over_grpc), "OK")
    yield Case("1,100 idle connections to metrics", partial(idle, 1100, servers.metrics, scrape), "200")
    yield Case("a silent connection to TLS metrics, and SIGTERM", partial(_silent_handshake, servers), "200")
    yield Case("150 bodies of 4 MB, sent slowly", partial(_slow_bodies, servers), "200")
    yield Case("128 choices, streamed to a client that stops reading", partial(_stalled_reader, servers), "200")


def _get(url: str, verify: ssl.SSLContext | bool = True) -> str:
    return str(httpx.get(url, verify=verify, timeout=10, trust_env=False).status_code)


def _silent_handshake(servers: Servers) -> str:
    with TemporaryDirectory() as folder, Programs() as programs, Sockets(address := free_address()) as sockets:
        subprocess.run([_MAKE_CERTIFICATES, folder, "draft,127.0.0.1"], check=True, capture_output=True)
        tls = f"--ssl-certfile={folder}/draft/tls.crt", f"--ssl-keyfile={folder}/draft/tls.key"
        drafter = psutil.Process(programs.drafter(f"--metrics-listen={address}", *tls, model="suffix").pid)
        sockets.connect(source=STRANGER)
        trusting = ssl.create_default_context(cafile=f"{folder}/ca.crt")
        status = servers.bystander.newcomer(partial(_get, f"https://{address}/metrics", trusting))
        drafter.terminate()
        drafter.wait(timeout=5)
        return status


def _slow_bodies(servers: Servers) -> str:
    piece = b" " * (_BODY_BYTES // 50)
    with Sockets(servers.http) as sockets:
        connections = [sockets.connect(post_headers(_BODY_BYTES + 1), STRANGER) for _ in range(150)]
        for _ in range(50):
            for connection in connections:
                with suppress(ConnectionError):  # it has been refused
                    connection.sendall(piece)
            time.sleep(0.1)
        return servers.bystander.newcomer(partial(servers.post, "/v1/completions", _SHORT.ljust(_BODY_BYTES)))


def _stalled_reader(servers: Servers) -> str:
    fields = {"n": 128, "max_tokens": 1000, "ignore_eos": True, "logprobs": 20, "stream": True}
    body = json.dumps({"prompt": "Once", **fields}).encode()
    with Sockets(servers.http) as sockets:
        stalled = sockets.connect(source=STRANGER)
        stalled.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        stalled.sendall(post_headers(len(body)) + body)
        if (status := status_on(stalled)) != 200:
            return str(status)
        time.sleep(_STALL_SECONDS)
        return servers.bystander.newcomer(partial(servers.post, "/v1/completions", _SHORT))
