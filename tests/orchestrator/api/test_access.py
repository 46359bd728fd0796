"""A web page cannot use a server that has no key, whether by posting to it or by pointing its own name at it."""

import socket

import httpx
import pytest
from starlette.datastructures import Headers

from draftwire.rpc.address import Address
from orchestrator.api.access import Access, ForbiddenError
from orchestrator.options import FrontOptions
from tests.support.cluster import ANY_PORT

EVIL = "https://evil.example"


def lets_in(headers, listening="127.0.0.1", **flags):
    try:
        Access(FrontOptions(**flags), Address(listening, 8000)).refuse_foreign_pages(Headers(headers))
    except ForbiddenError:
        return False
    return True


def test_a_foreign_page_gets_a_403_that_names_the_flag(cluster):
    server = cluster.orchestrator(http=ANY_PORT, allowed_origins="https://a.example")

    def post(route="/v1/completions", **headers):
        body, plain = '{"prompt": "Hi", "max_tokens": 1}', {"content-type": "text/plain"}
        return httpx.post(server.url + route, content=body, headers=plain | headers, timeout=60)

    for refusal, flag in [(post(origin=EVIL), "--allowed-origins"), (post(host="evil.example"), "--allowed-hosts")]:
        assert refusal.status_code == 403 and flag in refusal.json()["error"]["message"]
    assert post("/v1/messages", origin=EVIL).json()["error"]["type"] == "permission_error"
    allowed = post(origin="https://a.example")
    assert allowed.status_code == post().status_code == 200
    assert allowed.headers["access-control-allow-origin"] == "https://a.example"


@pytest.mark.parametrize(
    "host",
    [
        *("", "localhost", "LOCALHOST:8000", "localhost.", "app.localhost", "mac.local", "host.docker.internal:1"),
        *("127.0.0.1:8000", "[::1]:8000", "0.0.0.0", "192.168.1.5", socket.gethostname()),
    ],
)
def test_local_hosts_are_let_in(host):
    assert lets_in({"host": host})


@pytest.mark.parametrize(
    "host", ["evil.example:8000", "localhost.evil.example", "127.0.0.1.evil.example", "8.8.8.8", "["]
)
def test_other_hosts_are_refused_on_loopback_without_a_key(host):
    assert not lets_in({"host": host}) and not lets_in({"host": host}, "::1", allowed_origins="*")
    assert lets_in({"host": host}, api_key="key") and lets_in({"host": host}, "0.0.0.0")


def test_allowed_hosts_holds_on_any_listener_as_in_a_container():
    for listening in ("127.0.0.1", "0.0.0.0"):
        hosts = "orchestrator:8000", "localhost:8000", "evil.example"
        assert [lets_in({"host": each}, listening, allowed_hosts="Orchestrator") for each in hosts] == [
            True,
            True,
            False,
        ]
        assert lets_in({"host": "evil.example"}, listening, allowed_hosts="orchestrator *")


@pytest.mark.parametrize("origin", [EVIL, "null", "", "http://localhost.evil.example", "http://192.168.1.5"])
def test_foreign_origins_are_refused_on_any_listener_without_a_key(origin):
    headers = {"host": "localhost:8000", "origin": origin}
    assert not lets_in(headers) and not lets_in(headers, "0.0.0.0", allowed_origins="https://a.example")
    assert lets_in(headers, api_key="key") and lets_in(headers, allowed_origins='["*"]')


@pytest.mark.parametrize(
    "headers",
    [
        {"origin": "http://localhost:5173"},
        {"origin": "http://[::1]:5173"},
        {"origin": "vscode-webview://abc"},
        {"origin": "https://chat.example", "host": "chat.example"},
        {"origin": "https://chat.example", "host": "behind-a-proxy:8000", "sec-fetch-site": "same-origin"},
    ],
)
def test_local_pages_and_the_servers_own_are_let_in(headers):
    assert lets_in(headers, "0.0.0.0")
