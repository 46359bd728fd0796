"""How each API frames its events and words its errors."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

from fastapi.responses import JSONResponse, Response
from starlette.exceptions import HTTPException

from draftwire.errors import ContextLengthError, DraftwireError
from draftwire.generation import Chunk
from orchestrator.api.bodies import Json

_ANTHROPIC_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
    504: "timeout_error",
}
_OPENAI_CODES = {404: "unknown_url", 503: "service_unavailable", 504: "timeout"}


class Reply(Protocol):
    """Feed it every chunk: through `events` when streaming, or all at once through `whole`."""

    id: str

    def set_model(self, name: str) -> None: ...

    def events(self, chunk: Chunk) -> list[Json]: ...

    def keep_alive(self) -> list[Json]: ...

    def last_events(self) -> list[Json]: ...

    def whole(self, chunks: Sequence[Chunk]) -> Json | list[Json]: ...


@dataclass(frozen=True)
class Dialect:
    error_body: Callable[[DraftwireError], Json]
    named_events: bool  # by their types
    ending: str = ""  # of a stream whose events have no names

    def encode(self, events: Iterable[Json], last: bool = False) -> bytes:
        if self.named_events:
            return "".join(f"event: {event['type']}\ndata: {json.dumps(event)}\n\n" for event in events).encode()
        return ("".join(f"data: {json.dumps(event)}\n\n" for event in events) + self.ending * last).encode()

    def error_response(self, error: Exception) -> Response:
        error = _as_ours(error)
        headers = {"retry-after": "1"} if error.http_status in (429, 503) else None
        return JSONResponse(self.error_body(error), error.http_status, headers)


def whole_choices(chunks: Iterable[Chunk]) -> list[Chunk]:
    """One chunk for each choice, in order, with all of its output."""
    by_choice: dict[int, list[Chunk]] = defaultdict(list)
    for chunk in chunks:
        by_choice[chunk.index].append(chunk)
    return [_joined(by_choice[index]) for index in sorted(by_choice)]


def _joined(chunks: Sequence[Chunk]) -> Chunk:
    return replace(
        chunks[-1],
        text="".join(chunk.text for chunk in chunks),
        token_ids=tuple(token for chunk in chunks for token in chunk.token_ids),
        logprobs=tuple(entry for chunk in chunks for entry in chunk.logprobs),
        parts=tuple(part for chunk in chunks for part in chunk.parts),
        echo=chunks[0].echo,
    )


def dialect_of(path: str) -> Dialect:
    if path.startswith("/v1/messages"):
        return Dialect(_anthropic_error, named_events=True)
    if path.startswith("/v1/responses"):
        return Dialect(_responses_error, named_events=True)
    if path == "/infill":
        return Dialect(_llama_cpp_error, named_events=False)
    return Dialect(_openai_error, named_events=False, ending="data: [DONE]\n\n")


def _openai_error(error: DraftwireError) -> Json:
    status = error.http_status
    kind = "rate_limit_error" if status == 429 else "invalid_request_error" if status < 500 else "server_error"
    code = error.code or _OPENAI_CODES.get(status, "invalid_request" if status < 500 else "server_error")
    return {"error": {"message": str(error), "type": kind, "param": error.param, "code": code}}


def _llama_cpp_error(error: DraftwireError) -> Json:
    return {"error": _openai_error(error)["error"] | {"code": error.http_status}}


def _responses_error(error: DraftwireError) -> Json:
    """As an event it has the fields at its top, and the `openai` package raises it only if they are under `error`."""
    body = _openai_error(error)
    return {**body["error"], "type": "error", **body}


def _anthropic_error(error: DraftwireError) -> Json:
    kind = _ANTHROPIC_TYPES.get(error.http_status, "invalid_request_error" if error.http_status < 500 else "api_error")
    # Its clients know an overflow by these words.
    message = f"prompt is too long: {error}" if isinstance(error, ContextLengthError) else str(error)
    return {"type": "error", "error": {"type": kind, "message": message}}


def _as_ours(error: Exception) -> DraftwireError:
    match error:
        case DraftwireError():
            return error
        case HTTPException():
            status, message = error.status_code, error.detail
        case ConnectionAbortedError():
            status, message = 400, "the body was cut short"
        case _:
            status, message = 500, f"internal error: {type(error).__name__}"
    ours = DraftwireError(message)
    ours.http_status = status
    return ours
