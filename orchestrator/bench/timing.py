"""Timing one request, over gRPC or against an OpenAI-compatible server."""

import json
import ssl
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Protocol

import httpx

from draftwire.client import Chat, Client
from draftwire.errors import ConfigError, DraftwireError, InvalidRequestError, UnavailableError
from draftwire.generation import Prompt
from draftwire.process.prompt_file import FilePrompt
from orchestrator.api.bodies import parse_body
from orchestrator.api.openai.messages import chat_request
from orchestrator.api.openai.schemas import ChatBody
from orchestrator.bench.options import BenchOptions
from orchestrator.options import ServerChoice


@dataclass
class Sample:
    """Times are `time.perf_counter()`."""

    category: str
    started: float = field(default_factory=time.perf_counter)
    first_at: float = 0.0
    last_at: float = 0.0
    chunks: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    tokens: int = 0
    first_tokens: int = 1  # in the first chunk
    token_ids: list[int] = field(default_factory=list)
    rounds: int = 0  # like the next two, only from Draftwire
    draft_tokens: int = 0
    accepted_tokens: int = 0

    def mark_chunk(self) -> None:
        self.last_at = time.perf_counter()
        self.first_at = self.first_at or self.last_at
        self.chunks += 1


class Timer(Protocol):
    def __call__(self, options: BenchOptions, prompt: FilePrompt, **fields: Any) -> Sample:
        """`fields` are further ones for the request, which have the same names in both APIs."""


def time_grpc(client: Client, options: BenchOptions, prompt: FilePrompt, as_chat: bool = True, **fields: Any) -> Sample:
    asked = _as_chat(prompt) if as_chat and not prompt.raw else prompt.text
    sample = Sample(prompt.category)
    for chunk in client.generate(
        asked,
        max_tokens=options.max_tokens,
        ignore_eos=options.ignore_eos,
        temperature=options.temperature,
        seed=options.seed,
        **fields,
    ):
        sample.mark_chunk()
        if sample.chunks == 1:
            sample.first_tokens = len(chunk.token_ids)
        sample.token_ids += chunk.token_ids
        if chunk.finish:
            usage = chunk.finish.usage
            sample.prompt_tokens, sample.cached_tokens = usage.prompt_tokens, usage.cached_tokens
            drafting = chunk.finish.acceptance
            sample.rounds, sample.draft_tokens = drafting.rounds, drafting.draft_tokens
            sample.accepted_tokens = drafting.accepted_tokens
    sample.tokens = len(sample.token_ids)
    return sample


def _as_chat(prompt: FilePrompt) -> Prompt:
    if not prompt.chat:
        return Chat(**prompt.fields)
    return chat_request(parse_body(ChatBody, json.dumps(prompt.chat).encode())).prompt


class OpenAiServer:
    def __init__(self, url: str, model: str | None, access: ServerChoice) -> None:
        base = (url if "://" in url else f"http://{url}").rstrip("/")
        try:
            tls = ssl.create_default_context(cafile=access.tls_ca_certs)
            if access.tls_certfile:
                tls.load_cert_chain(access.tls_certfile, access.tls_keyfile)
            self.http = httpx.Client(
                base_url=base if httpx.URL(base).path != "/" else f"{base}/v1",
                headers={"Authorization": f"Bearer {access.api_key}"} if access.api_key else None,
                timeout=httpx.Timeout(3600, connect=10),
                limits=httpx.Limits(max_connections=None),
                verify=tls,
            )
        except (OSError, httpx.InvalidURL) as error:
            raise ConfigError(f"cannot use --url {url}: {error}") from None
        self._model = model or self._first_model()

    def time(self, options: BenchOptions, prompt: FilePrompt, **fields: Any) -> Sample:
        raw = options.raw or prompt.raw
        body = {
            "model": self._model,
            **({"prompt": prompt.text} if raw else prompt.fields),
            **({"ignore_eos": True} if options.ignore_eos else {}),
            "max_tokens": options.max_tokens,
            "temperature": options.temperature,
            "seed": options.seed,
            "stream": True,
            "stream_options": {"include_usage": True},
            **({"return_token_ids": True} if options.compare else {}),
            **fields,
        }
        sample = Sample(prompt.category)
        with self._request("POST", "completions" if raw else "chat/completions", body) as response:
            for line in _event_lines(response):
                if line.startswith("data:") and line[5:].strip() != "[DONE]":
                    _read_event(json.loads(line[5:]), sample)
        if not sample.chunks:
            sample.mark_chunk()
        sample.tokens = sample.tokens or sample.chunks  # a server that reports no usage
        return sample

    def _first_model(self) -> str:
        with self._request("GET", "models") as response:
            return str(json.loads(response.read())["data"][0]["id"])

    @contextmanager
    def _request(self, method: str, path: str, body: Any = None) -> Iterator[httpx.Response]:
        url = f"{self.http.base_url}{path}"
        try:
            with self.http.stream(method, path, json=body) as response:
                if not response.is_success:
                    text = " ".join(response.read().decode(errors="replace").split())[:300]
                    kind = InvalidRequestError if response.status_code == 400 else DraftwireError
                    raise kind(f"{url} answered {response.status_code}: {text}")
                yield response
        except httpx.HTTPError as error:
            raise UnavailableError(f"cannot reach {url}: {error}") from None
        except (ValueError, LookupError, TypeError, AttributeError):
            raise DraftwireError(f"{url} did not answer as an OpenAI-compatible server does") from None


def _event_lines(response: httpx.Response) -> Iterator[str]:
    """httpx's own lines also break at characters that JSON allows inside a string."""
    rest = b""
    for data in response.iter_bytes():
        *lines, rest = (rest + data).split(b"\n")
        yield from (line.decode() for line in lines)


def _read_event(event: dict[str, Any], sample: Sample) -> None:
    if error := event.get("error"):
        raise DraftwireError(f"the server failed mid-stream: {error}")
    for choice in event.get("choices") or ():
        sample.token_ids += choice.get("token_ids") or ()
        if choice.get("text") or any(value for key, value in (choice.get("delta") or {}).items() if key != "role"):
            sample.mark_chunk()
        elif choice.get("finish_reason") and sample.chunks:
            sample.last_at = time.perf_counter()  # the EOS token counts, and has no text
    if usage := event.get("usage"):
        sample.prompt_tokens, sample.tokens = usage["prompt_tokens"], usage["completion_tokens"]
        sample.cached_tokens = (usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0
        drafting = usage.get("speculation") or {}
        sample.rounds, sample.draft_tokens = drafting.get("rounds", 0), drafting.get("draft_tokens", 0)
        sample.accepted_tokens = drafting.get("accepted_tokens", 0)
