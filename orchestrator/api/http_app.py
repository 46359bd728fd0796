"""The HTTP routes: OpenAI's, /health and /metrics."""

import asyncio
import json
import time
from collections.abc import AsyncGenerator, Coroutine, Sequence
from contextlib import aclosing
from typing import Any

import fastapi
from fastapi.responses import JSONResponse, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from draftwire.errors import DraftwireError, UnauthenticatedError, UnavailableError
from draftwire.generation import Chunk, Request
from draftwire.limits import MAX_REQUEST_BYTES
from draftwire.rpc.security import WRONG_KEY, presents_key
from orchestrator.api.openai.messages import chat_request
from orchestrator.api.openai.replies import ChatReply, CompletionReply, Json, Reply
from orchestrator.api.openai.schemas import Body, ChatBody, CompletionBody, parse_body
from orchestrator.orchestrator import Orchestrator

_ERROR_TYPES = {401: "authentication_error", 404: "not_found_error", 429: "rate_limit_error"}


def build_app(orchestrator: Orchestrator) -> fastapi.FastAPI:
    async def authorize(request: fastapi.Request) -> None:
        key = orchestrator.options.front.api_key
        if key and not presents_key(request.headers.get("authorization", ""), key):
            raise UnauthenticatedError(WRONG_KEY)

    app, started = fastapi.FastAPI(openapi_url=None), int(time.time())
    guarded = fastapi.APIRouter(dependencies=[fastapi.Depends(authorize)])
    for kind in (DraftwireError, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(kind, lambda request, error: _error_response(error))

    def described(name: str | None) -> Json:
        if not (model := orchestrator.services.model):
            raise UnavailableError(f"no target has answered yet ({orchestrator.services.targets.problems()})")
        if name and not orchestrator.answers_to(name):
            raise HTTPException(
                404, f"the model {name[:200]} does not exist; this server has {orchestrator.model_name}"
            )
        details = {"created": started, "owned_by": "draftwire", "max_model_len": model.target.model.max_model_len}
        return {"id": orchestrator.model_name, "object": "model", **details}

    @app.get("/health")
    async def health() -> Response:
        return Response(status_code=200 if orchestrator.healthy else 503)

    @guarded.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(orchestrator.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @guarded.get("/v1/models")
    async def models() -> Response:
        return JSONResponse({"object": "list", "data": [described(None)]})

    @guarded.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        return JSONResponse(described(name))

    @guarded.post("/v1/completions")
    async def completions(request: fastapi.Request) -> Response:
        body = await asyncio.to_thread(parse_body, CompletionBody, await _read_body(request))
        requests = await asyncio.to_thread(body.requests)
        return _Generation(orchestrator, body, requests, CompletionReply(body, described(body.model)["id"]))

    @guarded.post("/v1/chat/completions")
    async def chat_completions(request: fastapi.Request) -> Response:
        body = await asyncio.to_thread(parse_body, ChatBody, await _read_body(request))
        reply = ChatReply(body, described(body.model)["id"])
        assert orchestrator.services.model
        templates = orchestrator.services.model.vocabulary.templates
        chat = await asyncio.to_thread(chat_request, body, templates.show_tools)
        return _Generation(orchestrator, body, [chat], reply)

    app.include_router(guarded)
    return app


class _Generation(Response):
    """Generates while it is being sent, and stops when the client goes away.

    The status waits for the first chunk, so that whatever the target refuses is still a proper HTTP error.
    """

    def __init__(self, orchestrator: Orchestrator, body: Body, requests: Sequence[Request], reply: Reply) -> None:
        super().__init__()
        self._chunks = orchestrator.generate(requests, reply.id, reply.set_model)
        self._stream = body.stream
        self._reply = reply

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def disconnection() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass

        async def respond() -> None:
            async with aclosing(self._chunks) as chunks:
                if self._stream:
                    await self._send_events(await anext(chunks), chunks, send)
                else:
                    whole = await asyncio.to_thread(self._whole, [chunk async for chunk in chunks])
                    await whole(scope, receive, send)

        await _race(respond(), disconnection())

    def _whole(self, chunks: Sequence[Chunk]) -> Response:
        return JSONResponse(self._reply.whole(chunks), headers={"x-request-id": self._reply.id})

    async def _send_events(self, first: Chunk, rest: AsyncGenerator[Chunk], send: Send) -> None:
        async def emit(events: Sequence[Json], end: str = "") -> None:
            text = "".join(f"data: {json.dumps(event)}\n\n" for event in events) + end
            await send({"type": "http.response.body", "body": text.encode(), "more_body": not end})

        headers = {"content-type": "text/event-stream", "cache-control": "no-cache", "x-request-id": self._reply.id}
        encoded = [(name.encode(), value.encode()) for name, value in headers.items()]
        await send({"type": "http.response.start", "status": 200, "headers": encoded})
        await emit(self._reply.events(first))
        try:
            async for chunk in rest:
                await emit(self._reply.events(chunk))
            last = self._reply.last_events()
        except DraftwireError as error:
            last = [_error_body(error.http_status, str(error))]
        await emit(last, "data: [DONE]\n\n")


async def _race(*coroutines: Coroutine[Any, Any, None]) -> None:
    tasks = [asyncio.create_task(coroutine) for coroutine in coroutines]
    try:
        for task in (await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED))[0]:
            task.result()
    finally:
        for task in tasks:
            task.cancel()


async def _read_body(request: fastapi.Request) -> bytes:
    too_large = HTTPException(413, f"the body is larger than {MAX_REQUEST_BYTES} bytes")
    if int(request.headers.get("content-length", 0)) > MAX_REQUEST_BYTES:
        raise too_large
    body = bytearray()
    async for part in request.stream():
        body += part
        if len(body) > MAX_REQUEST_BYTES:
            raise too_large
    return bytes(body)


def _error_body(status: int, message: str) -> Json:
    kind = _ERROR_TYPES.get(status, "invalid_request_error" if status < 500 else "server_error")
    return {"error": {"message": message, "type": kind, "param": None, "code": status}}


def _error_response(error: Exception) -> Response:
    match error:
        case DraftwireError():
            status, message = error.http_status, str(error)
        case HTTPException():
            status, message = error.status_code, error.detail
        case ClientDisconnect():
            status, message = 400, "the body was cut short"
        case _:
            status, message = 500, f"internal error: {type(error).__name__}"
    return JSONResponse(_error_body(status, message), status, {"retry-after": "1"} if status in (429, 503) else None)
