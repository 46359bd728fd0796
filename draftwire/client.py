"""Typed clients for the orchestrator's gRPC service. They import no torch."""

from collections.abc import AsyncIterator, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, Self, Unpack, cast

import grpc
from grpc_health.v1.health_pb2 import HealthCheckRequest
from grpc_health.v1.health_pb2_grpc import HealthStub

from draftwire.errors import ConfigError, require
from draftwire.generation import (
    Call,
    Chat,
    Chunk,
    Finish,
    Infill,
    Prompt,
    Request,
    ServerInfo,
    SourceFile,
    Tool,
    calls_of,
    text_of,
)
from draftwire.images.content import Image
from draftwire.logprobs import TokenLogprobs
from draftwire.process.options import ORCHESTRATOR_ADDRESS
from draftwire.process.telemetry.request_ids import REQUEST_ID, as_request_id
from draftwire.rpc.address import Address
from draftwire.rpc.channels import error_from_rpc, open_channel
from draftwire.rpc.security import ClientTls
from draftwire.sampling import SamplingOptions
from draftwire.v1.generation_pb2 import GenerationInfoRequest
from draftwire.v1.generation_pb2_grpc import GenerationStub
from draftwire.wire import generation as wire

__all__ = [
    "AsyncClient",
    "Chat",
    "Chunk",
    "Client",
    "ClientTls",
    "Completion",
    "Image",
    "Infill",
    "Options",
    "SourceFile",
    "Tool",
]


class Options(SamplingOptions, total=False):
    """The keyword arguments of `generate` and `complete`: the fields of `GenerateRequest` and its sampling."""

    model: str
    user: str
    max_tokens: int
    thinking_token_budget: int
    stop: str | Sequence[str]
    stop_token_ids: Sequence[int]
    bad_words: str | Sequence[str]
    ignore_eos: bool
    n: int
    echo: bool
    prompt_logprobs: int
    prediction: str
    cache_salt: str
    skip_special_tokens: bool
    add_special_tokens: bool
    include_stop_str_in_output: bool
    truncate_prompt_tokens: int
    timeout: float  # seconds for the whole request
    num_speculative_tokens: int
    request_id: str  # names it in every program's log
    traceparent: str


_OF_THE_CALL = ("timeout", "request_id", "traceparent")
_OTHER_PROGRAMS = {"draftwire.v1.Target": "a target service", "draftwire.v1.Draft": "a draft service"}


@dataclass(frozen=True)
class Completion:
    """The chunks of one choice, joined."""

    text: str
    token_ids: list[int]
    logprobs: list[TokenLogprobs]
    finish: Finish
    reasoning: str = ""
    calls: list[Call] = field(default_factory=list)
    prompt_token_ids: list[int] = field(default_factory=list)  # with `echo` or `prompt_logprobs`
    prompt_logprobs: list[TokenLogprobs] = field(default_factory=list)
    prompt: str = ""

    @classmethod
    def join(cls, chunks: Iterable[Chunk], index: int = 0) -> "Completion":
        own = [chunk for chunk in chunks if chunk.index == index]
        finish = own[-1].finish if own else None
        if finish is None:
            raise ValueError(f"these chunks do not hold the end of choice {index}")
        ids = [token for chunk in own for token in chunk.token_ids]
        logprobs = [entry for chunk in own for entry in chunk.logprobs]
        parts = [part for chunk in own for part in chunk.parts]
        echoes = [chunk.echo for chunk in own if chunk.echo]
        return cls(
            "".join(chunk.text for chunk in own),
            ids,
            logprobs,
            finish,
            text_of(parts, "reasoning"),
            calls_of(parts),
            [token for echo in echoes for token in echo.token_ids],
            [entry for echo in echoes for entry in echo.logprobs],
            "".join(echo.text for echo in echoes),
        )


class _Connection:
    _api: Any

    def __init__(
        self, address: str = ORCHESTRATOR_ADDRESS, *, api_key: str | None = None, tls: ClientTls | None = None
    ) -> None:
        self.address = str(Address.parse(address))
        # Rare enough for any proxy in between to allow.
        self._channel = open_channel(self._api, self.address, tls, ("grpc.keepalive_time_ms", 300_000))
        self._stub: Any = GenerationStub(self._channel)
        self._metadata = (("authorization", f"Bearer {api_key}"),) if api_key else ()
        self._has_seen_models = False

    @contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except grpc.RpcError as error:
            if error.code() == grpc.StatusCode.UNIMPLEMENTED and "Method not found" in (error.details() or ""):
                raise ConfigError(f"{self.address} is {self._stranger()}, not an orchestrator") from None
            raise error_from_rpc(error, self.address) from None

    def _stranger(self) -> str:
        """What answers at the address, when it is not an orchestrator."""
        return "some other gRPC server"

    @contextmanager
    def _generation(self, request: Request, options: Options) -> Iterator[Any]:
        given = {REQUEST_ID: options.get("request_id"), "traceparent": options.get("traceparent")}
        metadata = (*self._metadata, *((name, as_request_id(value)) for name, value in given.items() if value))
        call = self._stub.Generate(wire.encode_request(request), timeout=options.get("timeout"), metadata=metadata)
        try:
            with self._errors():
                yield call
        finally:
            call.cancel()

    def _info(self, timeout: float) -> Any:
        return self._stub.Info(GenerationInfoRequest(), timeout=timeout, metadata=self._metadata)

    def _noted(self, info: ServerInfo) -> ServerInfo:
        self._has_seen_models = bool(info.models)
        return info

    def _must_check_server(self, request: Request) -> bool:
        return not self._has_seen_models and bool(_newer_fields(request))

    def _check_server(self, info: ServerInfo, request: Request) -> None:
        """One that has a model and lists no `models` lacks those fields, and protobuf would drop them in silence."""
        problem = f"this server would ignore {' and '.join(_newer_fields(request))}: upgrade it"
        require(info.models or not info.model.name, problem)


def _newer_fields(request: Request) -> list[str]:
    """Those that it sets, of the fields that the first release lacks."""
    messages = request.prompt.messages if isinstance(request.prompt, Chat) else ()
    given = {
        "model": request.model,
        "user": request.user,
        "thinking_token_budget": request.thinking_token_budget is not None,
        "bad_words": request.bad_words,
        "allowed_token_ids": "allowed_token_ids" in request.sampling,
        "an infill": isinstance(request.prompt, Infill),
        "raw_output": isinstance(request.prompt, Chat) and request.prompt.raw_output,
        "a message's parts": any(isinstance(message.get("content"), list | tuple) for message in messages),
    }
    return [name for name, value in given.items() if value]


def _request(prompt: Prompt, options: Options) -> Request:
    given: dict[str, Any] = {
        name: value for name, value in options.items() if value is not None and name not in _OF_THE_CALL
    }
    for name in ("stop", "bad_words"):
        if isinstance(given.get(name), str):
            given[name] = [given[name]]
    sampling = {name: given.pop(name) for name in SamplingOptions.__annotations__ if name in given}
    return Request(prompt, cast(SamplingOptions, sampling), **given)


def _require_one_choice(options: Options) -> None:
    require(options.get("n", 1) == 1, "complete() returns one choice; for more, use generate() and Completion.join()")


class Client(_Connection):
    """Every failure is a `draftwire.errors.DraftwireError`."""

    _api = grpc

    def generate(self, prompt: Prompt, **options: Unpack[Options]) -> Iterator[Chunk]:
        """Stream what follows text or token ids, answers a `Chat` or fills an `Infill`. Leaving early cancels it."""
        yield from self._stream(_request(prompt, options), options)

    def send(self, request: Request, request_id: str = "") -> Iterator[Chunk]:
        """`generate`, for a request that is already built."""
        return self._stream(request, Options(request_id=request_id))

    def complete(self, prompt: Prompt, **options: Unpack[Options]) -> Completion:
        _require_one_choice(options)
        return Completion.join(self.generate(prompt, **options))

    def info(self, timeout: float = 10) -> ServerInfo:
        with self._errors():
            return self._noted(wire.decode_info(self._info(timeout)))

    def close(self) -> None:
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _stream(self, request: Request, options: Options) -> Iterator[Chunk]:
        if self._must_check_server(request):
            self._check_server(self.info(), request)
        with self._generation(request, options) as call:
            yield from map(wire.decode_chunk, call)

    def _stranger(self) -> str:
        health: Any = HealthStub(self._channel)
        for service, program in _OTHER_PROGRAMS.items():
            with suppress(grpc.RpcError):  # a health service knows only its own program's name
                health.Check(HealthCheckRequest(service=service), timeout=5)
                return program
        return super()._stranger()


class AsyncClient(_Connection):
    """`Client` for asyncio. Create it inside the loop that uses it."""

    _api = grpc.aio

    async def generate(self, prompt: Prompt, **options: Unpack[Options]) -> AsyncIterator[Chunk]:
        request = _request(prompt, options)
        if self._must_check_server(request):
            self._check_server(await self.info(), request)
        with self._generation(request, options) as call:
            async for message in call:
                yield wire.decode_chunk(message)

    async def complete(self, prompt: Prompt, **options: Unpack[Options]) -> Completion:
        _require_one_choice(options)
        return Completion.join([chunk async for chunk in self.generate(prompt, **options)])

    async def info(self, timeout: float = 10) -> ServerInfo:  # noqa: ASYNC109
        with self._errors():
            return self._noted(wire.decode_info(await self._info(timeout)))

    async def close(self) -> None:
        await self._channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()
