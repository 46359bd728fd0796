"""Spans that are recorded, and sent to a collector."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any
from urllib.parse import urlsplit

from opentelemetry import trace
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from draftwire.errors import ConfigError
from draftwire.process.telemetry.spans import Attributes, Span

_PROPAGATOR = TraceContextTextMapPropagator()
_HTTP_PATH = "/v1/traces"


class RecordingSpan(Span):
    def __init__(self, span: trace.Span) -> None:
        headers: dict[str, str] = {}
        _PROPAGATOR.inject(headers, trace.set_span_in_context(span))
        super().__init__(headers)
        self._span = span

    def set(self, attributes: Attributes) -> None:
        self._span.set_attributes(attributes)


class Exporter:
    """Its provider is not the global one, or FastAPI would add a span for every health check and scrape."""

    def __init__(self, program: str, endpoint: str) -> None:
        name = f"{os.environ.get('OTEL_SERVICE_NAME') or 'draftwire'}-{program}"
        self._provider = TracerProvider(resource=Resource.create({"service.name": name}), shutdown_on_exit=False)
        self._provider.add_span_processor(BatchSpanProcessor(_connect(endpoint)))
        self._tracer = self._provider.get_tracer("draftwire")

    @contextmanager
    def span(self, name: str, headers: Mapping[str, Any]) -> Iterator[Span]:
        span = self._tracer.start_span(name, _PROPAGATOR.extract(headers), trace.SpanKind.SERVER)
        try:
            yield RecordingSpan(span)
        except Exception as error:
            span.set_status(trace.StatusCode.ERROR, type(error).__name__)  # its message may quote the prompt
            raise
        finally:
            span.end()

    def close(self) -> None:
        self._provider.shutdown()


def _connect(endpoint: str) -> SpanExporter:
    try:
        url = urlsplit(endpoint if "://" in endpoint else f"grpc://{endpoint}")
        if url.scheme not in ("grpc", "http", "https") or not url.hostname or url.port == 0:
            raise ValueError
    except ValueError:
        raise ConfigError("--otlp-traces-endpoint must be a URL, such as http://127.0.0.1:4317") from None
    protocol = os.environ.get("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL") or os.environ.get("OTEL_EXPORTER_OTLP_PROTOCOL")
    if protocol not in (None, "", "grpc", "http/protobuf"):
        raise ConfigError(f"the OTLP protocol must be grpc or http/protobuf, not {protocol}")
    path = url.path.rstrip("/")
    if url.scheme == "grpc" or not (path or protocol == "http/protobuf"):
        from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as over_grpc

        return over_grpc.OTLPSpanExporter(url._replace(path="").geturl(), insecure=url.scheme != "https")
    from opentelemetry.exporter.otlp.proto.http import trace_exporter as over_http

    return over_http.OTLPSpanExporter(url._replace(path=path or _HTTP_PATH).geturl())
