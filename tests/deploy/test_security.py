"""TLS, client certificates and the API key, on every RPC and route."""

import logging
import re
import socket
import ssl

import grpc
import httpx
import pytest
from grpc_health.v1 import health_pb2
from grpc_reflection.v1alpha import reflection_pb2
from typer.testing import CliRunner

from draftwire import limits
from draftwire.client import Client, ClientTls
from draftwire.errors import ConfigError, UnavailableError
from draftwire.process.flags import new_app, with_groups
from draftwire.process.options import TlsOptions
from draftwire.rpc.address import Address
from draftwire.rpc.channels import open_channel
from draftwire.rpc.identity import client_name
from draftwire.rpc.security import warn_if_exposed
from draftwire.v1 import draft_pb2, generation_pb2, target_pb2
from orchestrator.api import http_server
from orchestrator.options import FrontOptions, ServerChoice
from orchestrator.orchestrator import Orchestrator
from tests.faults.programs import is_serving
from tests.support.cluster import ANY_PORT, eventually
from tests.support.ports import free_address
from tests.support.raw_clients import STRANGER, Sockets, is_closed

KEY = "correct-horse-battery"
WRONG_HEADERS = [None, "Bearer wrong", f"Bearer {KEY}x", f"Bearer {KEY[:-1]}", "Bearer", KEY, f"Basic {KEY}"]
ROUTES = [
    ("GET", "/metrics"),
    ("GET", "/version"),
    ("GET", "/openapi.json"),
    ("POST", "/infill"),
    ("GET", "/v1/models"),
    ("GET", "/v1/models/tiny"),
    ("POST", "/v1/completions"),
    ("POST", "/v1/chat/completions"),
    ("POST", "/v1/responses"),
    ("POST", "/v1/responses/input_tokens"),
    ("POST", "/v1/messages"),
    ("POST", "/v1/messages/count_tokens"),
    ("POST", "/tokenize"),
    ("POST", "/detokenize"),
]


def methods(module):
    """Read from the protos, so that a new RPC is tested as soon as it exists."""
    services = [*module.DESCRIPTOR.services_by_name.values(), *reflection_pb2.DESCRIPTOR.services_by_name.values()]
    return [f"/{service.full_name}/{method.name}" for service in services for method in service.methods]


def status_of(address, method, tls=None, authorization=None):
    """Of a call with one empty message."""
    with open_channel(grpc, address, tls) as channel:
        metadata = [("authorization", authorization)] if authorization else []
        call = channel.stream_stream(method)(iter([b""]), metadata=metadata, timeout=20)
        try:
            list(call)
        except grpc.RpcError as error:
            return error.code().name
    return "OK"


def files(certificates, name, authority="ours"):
    own = certificates / authority / name
    return str(certificates / "ours/ca.crt"), str(own / "tls.crt"), str(own / "tls.key")


def serving_flags(certificates, name):
    return dict(zip(("ssl_ca_certs", "ssl_certfile", "ssl_keyfile"), files(certificates, name), strict=True))


def https(certificates, tls):
    context = ssl.create_default_context(cafile=certificates / "ours/ca.crt")
    if tls.certfile:
        context.load_cert_chain(tls.certfile, tls.keyfile)
    return httpx.Client(verify=context, trust_env=False, timeout=60)


@pytest.fixture
def secured(cluster, certificates):
    """The three programs, each of which demands a client certificate, and their plain health ports."""
    target = cluster.target(**serving_flags(certificates, "target"))
    drafter = cluster.drafter(**serving_flags(certificates, "draft"))
    names = "service_ca_certs", "service_certfile", "service_keyfile"
    orchestrator = cluster.orchestrator(
        target,
        drafter,
        http=ANY_PORT,
        health_listen=(probes := free_address()),
        num_speculative_tokens=2,
        **serving_flags(certificates, "orchestrator"),
        **dict(zip(names, files(certificates, "orchestrator"), strict=True)),
    )
    orchestrator.probes = probes
    return {generation_pb2: orchestrator, target_pb2: target, draft_pb2: drafter}


def untrusted_clients(certificates):
    return [ClientTls(str(certificates / "ours/ca.crt")), ClientTls(*files(certificates, "client", "strangers"))]


def test_every_rpc_but_health_needs_the_key(cluster):
    address = cluster.orchestrator(api_key=KEY).address
    for method in methods(generation_pb2):
        assert {status_of(address, method, None, header) for header in WRONG_HEADERS} == {"UNAUTHENTICATED"}
        assert status_of(address, method, None, f"Bearer {KEY}") in ("OK", "INVALID_ARGUMENT")
    assert is_serving(address)


def test_every_route_but_health_needs_the_key_which_is_never_logged(cluster, caplog):
    caplog.set_level(logging.DEBUG)
    server = cluster.orchestrator(api_key=KEY, http=ANY_PORT, served_model_name="tiny")
    with httpx.Client(base_url=server.url, trust_env=False, timeout=60) as http:
        for method, path in ROUTES:
            for header in WRONG_HEADERS:
                response = http.request(method, path, headers={"authorization": header} if header else {})
                assert response.status_code == 401 and KEY not in response.text
            allowed = http.request(method, path, headers={"authorization": f"Bearer {KEY}"}, content="{}")
            assert allowed.status_code == (200 if method == "GET" else 400)
        assert http.get("/health").status_code == 200
    assert Client(server.address, api_key=KEY).complete("Hello", max_tokens=2, ignore_eos=True).token_ids
    assert KEY not in caplog.text


def test_the_routes_above_are_all_that_there_are(cluster, monkeypatch):
    apps, build = [], http_server.build_app
    monkeypatch.setattr(http_server, "build_app", lambda orchestrator: apps.append(build(orchestrator)) or apps[-1])
    cluster.orchestrator(http=ANY_PORT)
    paths = {re.sub(r"\{.*\}", "tiny", path) for path in apps[0].openapi()["paths"]}
    assert paths == {"/health", *(path for _, path in ROUTES)}


def parsed(group, *arguments, **variables):
    app, groups = new_app(""), []

    @app.command()
    @with_groups
    def run(options: group):
        groups.append(options)

    CliRunner().invoke(app, ["run", *arguments], env=variables, catch_exceptions=False)
    return groups[0]


def test_the_environment_holds_several_keys_of_which_a_client_presents_the_first():
    assert parsed(FrontOptions, DRAFTWIRE_API_KEY="a,1 b\n").api_keys() == ["a,1", "b"]
    assert parsed(ServerChoice, DRAFTWIRE_API_KEY="a,1 b\n").api_key == "a,1"
    assert parsed(FrontOptions, DRAFTWIRE_API_KEY="").api_keys() == []
    with pytest.raises(ConfigError, match="--api-key"):
        parsed(FrontOptions, DRAFTWIRE_API_KEY="\n").api_keys()


def test_a_key_that_no_client_could_send_is_refused_without_being_shown(cluster):
    with pytest.raises(ConfigError, match="--api-key") as refusal:
        cluster.orchestrator(api_key=f"{KEY}\n")
    assert KEY not in str(refusal.value)


@pytest.fixture
def senders(monkeypatch):
    """The `client` of each request that reaches an orchestrator."""
    seen, generate = [], Orchestrator.generate

    def noting(self, requests, *arguments, **options):
        seen.extend(request.client for request in requests)
        return generate(self, requests, *arguments, **options)

    monkeypatch.setattr(Orchestrator, "generate", noting)
    return seen


def complete(http, server, **headers):
    body = {"prompt": "Hi", "max_tokens": 1}
    http.post(f"{server.url}/v1/completions", json=body, headers=headers, timeout=60).raise_for_status()


def test_each_key_is_one_client_on_either_api(cluster, senders):
    server = cluster.orchestrator(api_key=[KEY, "another"], http=ANY_PORT)
    for key in (KEY, "another"):
        Client(server.address, api_key=key).complete("Hi", max_tokens=1)
        complete(httpx, server, authorization=f"Bearer {key}")
        complete(httpx, server, authorization="Bearer stale", **{"x-api-key": key})
    assert senders == [senders[0]] * 3 + [senders[3]] * 3 and senders[0] != senders[3]
    assert KEY not in senders[0]


def test_each_certificate_is_one_client_on_either_api(secured, certificates, senders):
    server = secured[generation_pb2]
    for name in ("client", "draft"):
        tls = ClientTls(*files(certificates, name))
        Client(server.address, tls=tls).complete("Hi", max_tokens=1)
        with https(certificates, tls) as http:
            complete(http, server)
    assert senders[0] == senders[1] != senders[2] == senders[3]


def test_without_either_the_address_is_the_client_whatever_the_headers_say(cluster, senders):
    server = cluster.orchestrator(http=ANY_PORT)
    Client(server.address, api_key="unchecked").complete("Hi", max_tokens=1)
    complete(httpx, server, authorization="Bearer other", **{"x-forwarded-for": STRANGER})
    with httpx.Client(transport=httpx.HTTPTransport(local_address=STRANGER)) as stranger:
        complete(stranger, server, forwarded="for=127.0.0.1", **{"x-forwarded-for": "127.0.0.1"})
    assert senders[0] == senders[1] != senders[2]


def test_a_local_user_is_one_client_over_ipv4_and_ipv6(cluster, senders):
    local = client_name(None, None, "127.0.0.1")
    assert client_name(None, None, "::1") == client_name(None, None, "::ffff:127.0.0.1") == local
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("this machine has no IPv6")
    server = cluster.orchestrator(listen="[::1]:0", http="[::1]:0")
    Client(server.address).complete("Hi", max_tokens=1)
    with httpx.Client(trust_env=False) as http:
        complete(http, server)
    assert senders == [local, local]


def test_mutual_tls_serves_a_trusted_client(secured, certificates):
    server, tls = secured[generation_pb2], ClientTls(*files(certificates, "client"))
    assert Client(server.address, tls=tls).complete("Hello", max_tokens=9, ignore_eos=True).finish.acceptance.drafts
    with https(certificates, tls) as http:
        assert http.post(f"{server.url}/v1/completions", json={"prompt": "Hello"}).status_code == 200


def test_every_rpc_of_every_program_needs_a_trusted_certificate(secured, certificates, monkeypatch):
    monkeypatch.setattr("draftwire.rpc.model_service._OPENING_SECONDS", 0)  # for a sequence that is never opened
    trusted = ClientTls(*files(certificates, "client"))
    for module, server in secured.items():
        for method in methods(module):
            assert status_of(server.address, method, trusted) in ("OK", "INVALID_ARGUMENT", "FAILED_PRECONDITION")
            for tls in (None, *untrusted_clients(certificates)):
                assert status_of(server.address, method, tls) == "UNAVAILABLE"


def test_every_route_needs_a_trusted_certificate(secured, certificates, monkeypatch):
    monkeypatch.setattr("draftwire.rpc.model_service._OPENING_SECONDS", 0)  # for a sequence that is never opened
    url = secured[generation_pb2].url
    for tls in untrusted_clients(certificates):
        with https(certificates, tls) as http:
            for method, path in ROUTES:
                with pytest.raises(httpx.TransportError):
                    http.request(method, url + path)
    with pytest.raises(httpx.TransportError):
        httpx.get(url.replace("https", "http") + "/v1/models", trust_env=False, timeout=60)


def test_the_health_port_needs_no_certificate_and_serves_nothing_else(secured):
    probes = secured[generation_pb2].probes
    assert is_serving(probes)
    assert {status_of(probes, method) for method in methods(generation_pb2)} == {"UNIMPLEMENTED"}
    with grpc.insecure_channel(probes) as channel:
        check = channel.unary_unary("/grpc.health.v1.Health/Check")
        reply = check(health_pb2.HealthCheckRequest(service="liveness").SerializeToString())
    assert health_pb2.HealthCheckResponse.FromString(reply).status == health_pb2.HealthCheckResponse.SERVING


def test_a_services_metrics_need_a_trusted_certificate(cluster, certificates):
    cluster.target(private=True, metrics_listen=(address := free_address()), **serving_flags(certificates, "target"))
    with https(certificates, ClientTls(*files(certificates, "client"))) as http:
        assert "draftwire:num_open_sequences" in http.get(f"https://{address}/metrics").text
    with https(certificates, untrusted_clients(certificates)[0]) as http, pytest.raises(httpx.TransportError):
        http.get(f"https://{address}/metrics")


def test_silent_connections_to_a_metrics_port_block_neither_a_scrape_nor_the_end(cluster, certificates, monkeypatch):
    flags = serving_flags(certificates, "target")
    target = cluster.target(private=True, metrics_listen=(address := free_address()), **flags)
    with Sockets(address) as sockets, https(certificates, ClientTls(*files(certificates, "client"))) as http:
        monkeypatch.setattr(limits, "HEADER_SECONDS", 0.1)
        expiring = sockets.connect()
        eventually(lambda: is_closed(expiring), 30)
        monkeypatch.setattr(limits, "HEADER_SECONDS", 300)
        silent = sockets.connect()
        assert http.get(f"https://{address}/metrics").status_code == 200 and not is_closed(silent)
        target.stop()
        eventually(lambda: is_closed(silent), 30)


def test_a_service_whose_certificate_is_for_another_name_is_not_used(cluster, certificates):
    target = cluster.target(**serving_flags(certificates, "target"))
    impostor = cluster.drafter(private=True, **serving_flags(certificates, "client"))
    names = "service_ca_certs", "service_certfile", "service_keyfile"
    flags = dict(zip(names, files(certificates, "orchestrator"), strict=True))
    client = cluster.client(target, impostor, startup_timeout=0, **flags)
    eventually(lambda: client.info().drafters[0].problem == "its TLS certificate is for another name")


def test_a_client_does_not_trust_a_server_from_another_authority(secured, certificates):
    _, *own = files(certificates, "client")
    with pytest.raises(UnavailableError, match="not from a trusted authority"):
        Client(secured[generation_pb2].address, tls=ClientTls(str(certificates / "strangers/ca.crt"), *own)).info()


def test_a_client_is_told_that_a_server_does_not_use_tls(cluster, certificates):
    with pytest.raises(UnavailableError, match="does not use TLS"):
        Client(cluster.orchestrator().address, tls=ClientTls(*files(certificates, "client"))).info()


def test_unusable_tls_files_are_named(cluster, certificates):
    authority, certificate, _ = files(certificates, "target")
    for flags, cause in [
        ({"ssl_certfile": certificate}, "together"),
        ({"ssl_certfile": certificate, "ssl_keyfile": files(certificates, "draft")[2]}, "cannot use .*target/tls.crt"),
        ({"ssl_ca_certs": authority}, "needs --ssl-certfile"),
        ({"service_ca_certs": "missing.pem"}, "missing.pem"),
    ]:
        with pytest.raises(ConfigError, match=cause):
            cluster.orchestrator(**flags)


@pytest.mark.parametrize(
    ("host", "tls", "key", "warning"),
    [
        ("127.0.0.1", TlsOptions(), None, None),
        ("0.0.0.0", TlsOptions(), None, "no TLS and no client authentication"),
        ("0.0.0.0", TlsOptions(), [KEY], "no TLS"),
        ("::", TlsOptions("cert", "key"), None, "no client authentication"),
        ("0.0.0.0", TlsOptions("cert", "key"), [KEY], None),
        ("0.0.0.0", TlsOptions("cert", "key", "authority"), None, None),
    ],
)
def test_listening_beyond_loopback_unprotected_gives_a_warning(own_log, host, tls, key, warning):
    warn_if_exposed(Address(host, 1), tls, key)
    assert [message.rpartition(" has ")[2] for message in own_log.messages] == ([warning] if warning else [])
