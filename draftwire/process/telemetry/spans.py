"""OpenTelemetry spans. Until `export_spans` is called they record nothing, and need none of its packages."""

import re
import threading
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any, Protocol

Attributes = Mapping[str, str | float]

_TRACEPARENT = re.compile(r"[0-9a-f]{2}-[0-9a-f]{32}-[0-9a-f]{16}-[0-9a-f]{2}")
_FLUSH_SECONDS = 2.0


class Span:
    """One that records nothing."""

    def __init__(self, headers: Mapping[str, str] | None = None) -> None:
        self.headers = headers or {}  # for the calls that continue the trace

    def set(self, attributes: Attributes) -> None:
        pass


class Exporter(Protocol):
    def span(self, name: str, headers: Mapping[str, Any]) -> AbstractContextManager[Span]: ...

    def close(self) -> None: ...


_exporter: Exporter | None = None


def export_spans(exporter: Exporter) -> None:
    global _exporter
    _exporter = exporter


def flush_spans() -> None:
    """Before the process exits. A collector that is down holds that up only for a moment."""
    if _exporter:
        flushing = threading.Thread(target=_exporter.close, daemon=True)
        flushing.start()
        flushing.join(_FLUSH_SECONDS)


@contextmanager
def span(name: str, headers: Mapping[str, Any]) -> Iterator[Span]:
    """The server's span for a call with these headers."""
    if _exporter:
        with _exporter.span(name, headers) as recording:
            yield recording
    else:
        # The programs behind this one may export theirs.
        parent = headers.get("traceparent", "")
        yield Span({"traceparent": parent} if _TRACEPARENT.fullmatch(parent) else None)
