"""The id that names a request in every program's log, and the services' side of it."""

import logging
import string
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any
from urllib.parse import quote

from draftwire.process.telemetry.spans import span

log = logging.getLogger(__name__)

REQUEST_ID = "x-request-id"

_MAX_CHARACTERS = 200


def as_request_id(text: str) -> str:
    """One word of ASCII, which can stand in a log and a header whatever the client sent."""
    return quote(text.strip()[:_MAX_CHARACTERS], string.punctuation, errors="replace")[:_MAX_CHARACTERS]


def request_id_in(headers: Mapping[str, Any]) -> str:
    """Empty if there is none."""
    return as_request_id(headers.get(REQUEST_ID, ""))


@contextmanager
def observed_sequence(name: str, headers: Mapping[str, Any]) -> Iterator[None]:
    """A log line and a span for one of a service's sequences. The line comes first, in case the sequence kills it."""
    request_id = request_id_in(headers)
    if request_id:
        log.info("request %s: %s sequence opened", request_id, name)
    with span(name, headers) as own:
        own.set({"gen_ai.request.id": request_id})
        yield
