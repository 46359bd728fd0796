"""The HTTP routes. All but /health are behind the API key."""

import asyncio
import json
from datetime import UTC, datetime
from functools import cache

import fastapi
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import JSONResponse, PlainTextResponse, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException

from draftwire.errors import DraftwireError
from draftwire.process.commands.app import version
from orchestrator.api.access import authorize
from orchestrator.api.anthropic.messages_request import MessagesBody
from orchestrator.api.bodies import B, Json, Strict, parse_body
from orchestrator.api.dialects import dialect_of
from orchestrator.api.endpoints import ENDPOINTS
from orchestrator.api.openai.responses_request import ResponsesBody
from orchestrator.api.openapi import describe_api
from orchestrator.api.streaming import Generation, read_body
from orchestrator.api.tokenization import DetokenizeBody, TokenizeBody, tokenize
from orchestrator.orchestrator import Orchestrator

_BODIES: dict[str, type[Strict]] = {
    **{path: endpoint.body for path, endpoint in ENDPOINTS.items()},
    "/v1/messages/count_tokens": MessagesBody,
    "/v1/responses/input_tokens": ResponsesBody,
    "/tokenize": TokenizeBody,
    "/detokenize": DetokenizeBody,
}


def build_app(orchestrator: Orchestrator) -> fastapi.FastAPI:
    front, started = orchestrator.options.front, datetime.now(UTC).replace(microsecond=0)

    app = fastapi.FastAPI(title="Draftwire", version=version(), openapi_url=None)
    guarded = fastapi.APIRouter(dependencies=[fastapi.Depends(authorize)])
    for kind in (DraftwireError, HTTPException, ConnectionAbortedError, Exception):
        app.add_exception_handler(kind, lambda request, error: dialect_of(request.scope["path"]).error_response(error))
    if origins := front.origins():
        app.add_middleware(
            CORSMiddleware, origins, allow_methods=["*"], allow_headers=["*"], expose_headers=["x-request-id"]
        )

    def described(name: str) -> Json:
        return _model_card(name, orchestrator.require_model(name).target.model.max_model_len, started)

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
        return json.dumps(describe_api(app, _BODIES, needs_key=bool(front.api_keys())))

    @guarded.get("/v1/models")
    async def models() -> Response:
        cards = list(map(described, orchestrator.model_names()))
        page = {"has_more": False, "first_id": cards[0]["id"], "last_id": cards[-1]["id"]}
        return JSONResponse({"object": "list", "data": cards, **page})

    @guarded.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        return JSONResponse(described(name))

    async def count(body: MessagesBody | ResponsesBody) -> int:
        model, chat = orchestrator.require_model(body.model), await asyncio.to_thread(body.as_request)
        prompt = await orchestrator.measure_images(chat.prompt, model)
        return len(await asyncio.to_thread(tokenize, prompt, model, body.add_special_tokens))

    @guarded.post("/v1/messages/count_tokens")
    async def count_tokens(request: fastapi.Request) -> Response:
        return JSONResponse({"input_tokens": await count(await _read(MessagesBody, request))})

    @guarded.post("/v1/responses/input_tokens")
    async def input_tokens(request: fastapi.Request) -> Response:
        tokens = await count(await _read(ResponsesBody, request))
        return JSONResponse({"object": "response.input_tokens", "input_tokens": tokens})

    @guarded.post("/tokenize")
    async def to_tokens(request: fastapi.Request) -> Response:
        body = await _read(TokenizeBody, request)
        model = orchestrator.require_model(body.model)
        prompt = await orchestrator.measure_images(await asyncio.to_thread(body.as_prompt), model)
        return JSONResponse(await asyncio.to_thread(body.answer, prompt, model))

    @guarded.post("/detokenize")
    async def to_text(request: fastapi.Request) -> Response:
        body = await _read(DetokenizeBody, request)
        return JSONResponse(await asyncio.to_thread(body.answer, orchestrator.require_model(body.model)))

    app.include_router(guarded)
    return app


def _model_card(name: str, context: int, started: datetime) -> Json:
    """OpenAI's and Anthropic's clients ask at the same route, so it has the fields of both."""
    openai = {"object": "model", "created": int(started.timestamp()), "owned_by": "draftwire"}
    anthropic = {"type": "model", "created_at": started.isoformat(), "display_name": name, "lifecycle": "active"}
    return {"id": name, **openai, **anthropic, "max_model_len": context, "max_input_tokens": context}


async def _read(kind: type[B], request: fastapi.Request) -> B:
    return await asyncio.to_thread(parse_body, kind, await read_body(request))
