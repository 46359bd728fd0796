"""The HTTP routes. All but /health are behind the API key."""

import asyncio
import time

import fastapi
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import JSONResponse, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from draftwire.errors import DraftwireError, UnauthenticatedError, UnavailableError, UnknownModelError
from draftwire.limits import MAX_REQUEST_BYTES
from draftwire.rpc.security import WRONG_KEY, presents_key
from orchestrator.api.anthropic.messages_reply import MessagesReply
from orchestrator.api.anthropic.messages_request import MessagesBody
from orchestrator.api.bodies import B, Json, parse_body
from orchestrator.api.dialects import dialect_of
from orchestrator.api.openai.messages import chat_request
from orchestrator.api.openai.replies import ChatReply, CompletionReply
from orchestrator.api.openai.responses_reply import ResponsesReply
from orchestrator.api.openai.responses_request import ResponsesBody
from orchestrator.api.openai.schemas import ChatBody, CompletionBody
from orchestrator.api.streaming import Generation
from orchestrator.api.tokenization import DetokenizeBody, TokenizeBody, tokenize
from orchestrator.orchestrator import Orchestrator
from orchestrator.replicas.identities import ServedModel


def build_app(orchestrator: Orchestrator) -> fastapi.FastAPI:
    front, started = orchestrator.options.front, int(time.time())

    async def authorize(request: fastapi.Request) -> None:
        given = request.headers.get("authorization", ""), f"Bearer {request.headers.get('x-api-key', '')}"
        if front.api_key and not any(presents_key(each, front.api_key) for each in given):
            raise UnauthenticatedError(WRONG_KEY)

    app = fastapi.FastAPI(openapi_url=None)
    guarded = fastapi.APIRouter(dependencies=[fastapi.Depends(authorize)])
    for kind in (DraftwireError, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(kind, lambda request, error: dialect_of(request.scope["path"]).error_response(error))
    if origins := front.origins():
        app.add_middleware(
            CORSMiddleware, origins, allow_methods=["*"], allow_headers=["*"], expose_headers=["x-request-id"]
        )

    def served(name: str | None) -> ServedModel:
        if not (model := orchestrator.services.model):
            raise UnavailableError(f"no target has answered yet ({orchestrator.services.targets.problems()})")
        if name and not orchestrator.answers_to(name):
            raise UnknownModelError(f"the model {name[:200]} does not exist; this server has {orchestrator.model_name}")
        return model

    def name_for(name: str | None) -> str:
        served(name)
        return orchestrator.model_name

    def described(name: str | None) -> Json:
        details = {
            "created": started,
            "owned_by": "draftwire",
            "max_model_len": served(name).target.model.max_model_len,
        }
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
        body = await _read(CompletionBody, request)
        requests = await asyncio.to_thread(body.requests)
        return Generation(orchestrator, requests, CompletionReply(body, name_for(body.model)), body.stream)

    @guarded.post("/v1/chat/completions")
    async def chat_completions(request: fastapi.Request) -> Response:
        body = await _read(ChatBody, request)
        reply = ChatReply(body, name_for(body.model))
        return Generation(orchestrator, [await asyncio.to_thread(chat_request, body)], reply, body.stream)

    @guarded.post("/v1/responses")
    async def responses(request: fastapi.Request) -> Response:
        body = await _read(ResponsesBody, request)
        reply = ResponsesReply(body, name_for(body.model))
        return Generation(orchestrator, [await asyncio.to_thread(body.as_request)], reply, body.stream)

    @guarded.post("/v1/messages")
    async def messages(request: fastapi.Request) -> Response:
        body = await _read(MessagesBody, request)
        reply = MessagesReply(name_for(body.model))
        return Generation(orchestrator, [await asyncio.to_thread(body.as_request)], reply, body.stream)

    @guarded.post("/v1/messages/count_tokens")
    async def count_tokens(request: fastapi.Request) -> Response:
        body = await _read(MessagesBody, request)
        model, chat = served(body.model), await asyncio.to_thread(body.as_request)
        return JSONResponse({"input_tokens": len(await asyncio.to_thread(tokenize, chat.prompt, model))})

    @guarded.post("/tokenize")
    async def to_tokens(request: fastapi.Request) -> Response:
        body = await _read(TokenizeBody, request)
        return JSONResponse(await asyncio.to_thread(body.answer, served(body.model)))

    @guarded.post("/detokenize")
    async def to_text(request: fastapi.Request) -> Response:
        body = await _read(DetokenizeBody, request)
        return JSONResponse(await asyncio.to_thread(body.answer, served(body.model)))

    app.include_router(guarded)
    return app


async def _read(kind: type[B], request: fastapi.Request) -> B:
    too_large = HTTPException(413, f"the body is larger than {MAX_REQUEST_BYTES} bytes")
    if int(request.headers.get("content-length", 0)) > MAX_REQUEST_BYTES:
        raise too_large
    body = bytearray()
    async for part in request.stream():
        body += part
        if len(body) > MAX_REQUEST_BYTES:
            raise too_large
    return await asyncio.to_thread(parse_body, kind, bytes(body))
