"""The HTTP routes. All but /health are behind the API key."""

import asyncio
import json
import time
from functools import cache

import fastapi
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import JSONResponse, PlainTextResponse, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException

from draftwire.errors import DraftwireError, UnauthenticatedError
from draftwire.process.commands.app import version
from draftwire.rpc.security import WRONG_KEY, presents_key
from orchestrator.api.anthropic.messages_request import MessagesBody
from orchestrator.api.bodies import B, Json, Strict, parse_body
from orchestrator.api.dialects import dialect_of
from orchestrator.api.endpoints import ENDPOINTS
from orchestrator.api.openapi import describe_api
from orchestrator.api.streaming import Generation, read_body
from orchestrator.api.tokenization import DetokenizeBody, TokenizeBody, tokenize
from orchestrator.orchestrator import Orchestrator

_BODIES: dict[str, type[Strict]] = {
    **{path: endpoint.body for path, endpoint in ENDPOINTS.items()},
    "/v1/messages/count_tokens": MessagesBody,
    "/tokenize": TokenizeBody,
    "/detokenize": DetokenizeBody,
}


def build_app(orchestrator: Orchestrator) -> fastapi.FastAPI:
    front, started = orchestrator.options.front, int(time.time())

    async def authorize(request: fastapi.Request) -> None:
        given = request.headers.get("authorization", ""), f"Bearer {request.headers.get('x-api-key', '')}"
        if front.api_key and not any(presents_key(each, front.api_key) for each in given):
            raise UnauthenticatedError(WRONG_KEY)

    app = fastapi.FastAPI(title="Draftwire", version=version(), openapi_url=None)
    guarded = fastapi.APIRouter(dependencies=[fastapi.Depends(authorize)])
    for kind in (DraftwireError, HTTPException, ConnectionAbortedError, Exception):
        app.add_exception_handler(kind, lambda request, error: dialect_of(request.scope["path"]).error_response(error))
    if origins := front.origins():
        app.add_middleware(
            CORSMiddleware, origins, allow_methods=["*"], allow_headers=["*"], expose_headers=["x-request-id"]
        )

    def described(name: str | None) -> Json:
        context = orchestrator.require_model(name).target.model.max_model_len
        listed = name if name in front.model_names() else orchestrator.model_name
        return {"id": listed, "object": "model", "created": started, "owned_by": "draftwire", "max_model_len": context}

    def add_generating_route(path: str) -> None:
        @guarded.post(path, summary=ENDPOINTS[path].summary)
        async def generate(request: fastapi.Request) -> Response:
            return Generation(orchestrator, path, request)

    for path in ENDPOINTS:
        add_generating_route(path)

    @app.get("/health", response_class=Response)
    async def health() -> Response:
        return Response(status_code=200 if orchestrator.healthy else 503)

    @guarded.get("/metrics", response_class=PlainTextResponse)
    async def metrics() -> Response:
        return Response(generate_latest(orchestrator.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @guarded.get("/version")
    async def release() -> Response:
        return JSONResponse({"version": app.version})

    @guarded.get("/openapi.json")
    async def description() -> Response:
        return Response(await asyncio.to_thread(openapi), media_type="application/json")

    @cache
    def openapi() -> str:
        return json.dumps(describe_api(app, _BODIES, needs_key=bool(front.api_key)))

    @guarded.get("/v1/models")
    async def models() -> Response:
        return JSONResponse({"object": "list", "data": list(map(described, front.model_names() or [""]))})

    @guarded.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        return JSONResponse(described(name))

    @guarded.post("/v1/messages/count_tokens")
    async def count_tokens(request: fastapi.Request) -> Response:
        body = await _read(MessagesBody, request)
        model, chat = orchestrator.require_model(body.model), await asyncio.to_thread(body.as_request)
        return JSONResponse({"input_tokens": len(await asyncio.to_thread(tokenize, chat.prompt, model))})

    @guarded.post("/tokenize")
    async def to_tokens(request: fastapi.Request) -> Response:
        body = await _read(TokenizeBody, request)
        return JSONResponse(await asyncio.to_thread(body.answer, orchestrator.require_model(body.model)))

    @guarded.post("/detokenize")
    async def to_text(request: fastapi.Request) -> Response:
        body = await _read(DetokenizeBody, request)
        return JSONResponse(await asyncio.to_thread(body.answer, orchestrator.require_model(body.model)))

    app.include_router(guarded)
    return app


async def _read(kind: type[B], request: fastapi.Request) -> B:
    return await asyncio.to_thread(parse_body, kind, await read_body(request))
