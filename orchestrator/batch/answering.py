"""From one line to its result. The reply is written by the HTTP API's own code, from chunks that come over gRPC."""

import json
import threading
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from draftwire.client import Client
from draftwire.errors import ConfigError, DraftwireError, OverloadedError, UnauthenticatedError, UnavailableError
from draftwire.generation import Chunk, Echo, Request
from orchestrator.api.bodies import Json
from orchestrator.api.dialects import dialect_of
from orchestrator.api.endpoints import ENDPOINTS
from orchestrator.batch.request_file import Line

_PATIENCE_SECONDS = 60.0  # with a server that is full, or has no target
_RETRY_SECONDS = 1.0


@dataclass(frozen=True)
class Result:
    line: Line
    fields: Json  # what the output file gets
    tokens: int = 0


class Answerer:
    def __init__(self, client: Client, defaults: dict[str, Any]) -> None:
        """`defaults` are fields for the bodies that lack them."""
        client.info()  # a wrong address fails at once, and is not waited for
        self.stopped = threading.Event()
        self._client = client
        self._model_names: dict[str, str] = {}  # for replies, by what a request says
        self._defaults = defaults

    def answer(self, line: Line) -> Result:
        """Raises only what is no fault of the line's, and would fail all the others too."""
        if line.problem:
            return _failure(line, line.problem, None)
        endpoint = ENDPOINTS[line.url]
        try:
            data = json.dumps(self._defaults | line.body, ensure_ascii=False, separators=(",", ":"))
            exchange = endpoint.read(data.encode(errors="surrogatepass"), endpoint.reply_id(line.id))
            chunks: list[Chunk] = []
            for place, request in enumerate(exchange.requests):
                own = self._generate(request, line.id)
                chunks += (replace(chunk, index=place * request.n + chunk.index) for chunk in own)
            exchange.reply.set_model(self._model_name(exchange.requests[0].model))
        except (UnavailableError, UnauthenticatedError, ConfigError):
            raise
        except DraftwireError as error:
            return _failure(line, error, _response(line, error.http_status, dialect_of(line.url).error_body(error)))
        fields = _fields(line, _response(line, 200, exchange.reply.whole(chunks)), None)
        return Result(line, fields, sum(len(chunk.token_ids) for chunk in chunks))

    def _model_name(self, asked: str) -> str:
        if not self._model_names.get(asked):
            self._model_names[asked] = self._client.info().for_model(asked).model.name
        return self._model_names[asked]

    def _generate(self, request: Request, request_id: str) -> list[Chunk]:
        give_up_at = None
        while True:
            try:
                return list(_with_whole_echoes(self._client.send(request, request_id)))
            except (UnavailableError, OverloadedError):
                give_up_at = give_up_at or time.monotonic() + _PATIENCE_SECONDS
                if time.monotonic() >= give_up_at or self.stopped.wait(_RETRY_SECONDS):
                    raise


def _with_whole_echoes(chunks: Iterable[Chunk]) -> Iterator[Chunk]:
    """Over gRPC a prompt comes in pieces, just ahead of the chunk that it belongs to."""
    pieces: list[Echo] = []
    for chunk in chunks:
        if chunk.echo:
            pieces.append(chunk.echo)
        elif pieces:
            tokens = tuple(token for piece in pieces for token in piece.token_ids)
            logprobs = tuple(entry for piece in pieces for entry in piece.logprobs)
            yield replace(chunk, echo=Echo(tokens, pieces[0].text, logprobs))
            pieces = []
        else:
            yield chunk


def _failure(line: Line, error: DraftwireError, response: Json | None) -> Result:
    problem = {"code": error.code or error.cause, "message": str(error), "line": line.number}
    return Result(line, _fields(line, response, problem))


def _response(line: Line, status: int, body: Json | list[Json]) -> Json:
    return {"status_code": status, "request_id": line.id, "body": body}


def _fields(line: Line, response: Json | None, error: Json | None) -> Json:
    return {"id": line.id, "custom_id": line.custom_id, "response": response, "error": error}
