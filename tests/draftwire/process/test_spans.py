"""OpenTelemetry, against a collector that the test runs on loopback."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, HTTPServer

import grpc
import httpx
import pytest
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as pb
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc

from draftwire.errors import ConfigError
from draftwire.process.telemetry import spans
from draftwire.process.telemetry.otlp import Exporter
from tests.support.cluster import eventually
from tests.support.models import TARGET
from tests.support.ports import free_port
from tests.support.processes import serving

TRACE, PARENT = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"
HEADERS = {"traceparent": f"00-{TRACE}-{PARENT}-01", "x-request-id": "order-17"}


class Collector(trace_service_pb2_grpc.TraceServiceServicer):
    def __init__(self):
        self.spans = []  # with their programs' names

    def Export(self, request, context):
        for program in request.resource_spans:
            name = attributes(program.resource)["service.name"]
            self.spans += [(name, span) for scope in program.scope_spans for span in scope.spans]
        return pb.ExportTraceServiceResponse()


def attributes(message):
    return {each.key: getattr(each.value, each.value.WhichOneof("value")) for each in message.attributes}


@pytest.fixture(autouse=True)
def no_settings(monkeypatch):
    for name in [name for name in os.environ if name.startswith("OTEL_") or name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)


def test_up_from_a_config_file_gives_one_trace_across_the_three_programs(tmp_path, monkeypatch):
    monkeypatch.setenv("OTEL_BSP_SCHEDULE_DELAY", "100")
    collector, server, port = Collector(), grpc.server(ThreadPoolExecutor(1)), free_port()
    trace_service_pb2_grpc.add_TraceServiceServicer_to_server(collector, server)
    (tmp_path / "up.yaml").write_text(f"""
        model: {TARGET}
        draft-model: suffix
        listen: 127.0.0.1:0
        port: {port}
        max-model-len: 1K
        num-speculative-tokens: 2
        otlp-traces-endpoint: http://127.0.0.1:{server.add_insecure_port("127.0.0.1:0")}
    """)
    server.start()
    flags = "--served-model-name", "first", "second", "--config", tmp_path / "up.yaml"
    with (
        serving(tmp_path / "log", "draftwire", "up", *flags),
        httpx.Client(base_url=f"http://127.0.0.1:{port}/v1", timeout=60) as http,
    ):
        listed = [(each["id"], each["max_model_len"]) for each in http.get("models").json()["data"]]
        assert listed == [("first", 1024), ("second", 1024)]
        body = {"model": "second", "prompt": "Hi", "max_tokens": 6, "ignore_eos": True}
        assert http.post("completions", json=body, headers=HEADERS).json()["model"] == "first"
        eventually(lambda: len(collector.spans) == 3, 60)
    server.stop(None)

    found = dict(collector.spans)
    assert {span.trace_id.hex() for span in found.values()} == {TRACE}
    request, verify, propose = (found[f"draftwire-{name}"] for name in ("orchestrator", "target", "draft"))
    assert (request.parent_span_id.hex(), verify.name, propose.name) == (PARENT, "Verify", "Propose")
    assert verify.parent_span_id == propose.parent_span_id == request.span_id
    assert attributes(request)["gen_ai.usage.completion_tokens"] == 6
    log = (tmp_path / "log").read_text()
    assert all(f"{name}: request order-17" in log for name in ("orchestrator", "target", "draft"))


def test_over_http_a_failure_is_marked_without_its_message():
    collector = Collector()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["content-length"]))
            collector.Export(pb.ExportTraceServiceRequest.FromString(body), None)
            self.send_response(200)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        exporter = Exporter("target", f"http://127.0.0.1:{server.server_port}/v1/traces")
        with pytest.raises(ValueError), exporter.span("Verify", {"traceparent": "nonsense"}):
            raise ValueError("private words")
        exporter.close()
    ((_, span),) = collector.spans
    assert (span.status.message, span.parent_span_id) == ("ValueError", b"") and "private" not in str(span)


def test_an_endpoint_that_is_no_url_is_refused():
    for endpoint in ("ftp://127.0.0.1:0", "127.0.0.1:port"):
        with pytest.raises(ConfigError, match="--otlp-traces-endpoint must be a URL"):
            Exporter("target", endpoint)


def test_when_it_is_off_the_callers_trace_is_passed_on():
    with spans.span("Generate", HEADERS) as span, spans.span("Generate", {"traceparent": "é"}) as other:
        assert (span.headers, other.headers) == ({"traceparent": HEADERS["traceparent"]}, {})
