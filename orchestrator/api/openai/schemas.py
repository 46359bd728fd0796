"""The bodies of OpenAI's two completion requests. A field that is not here is refused by name."""

import json
from dataclasses import replace
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from draftwire import limits
from draftwire.errors import InvalidRequestError, require, require_at_most
from draftwire.generation import Prompt, Request
from draftwire.json_limits import parse_json, require_bounded, validate_schema
from draftwire.sampling import SEEDS, SamplingOptions

T = TypeVar("T")
B = TypeVar("B", bound="Body")

Items = Annotated[list[T], Field(fail_fast=True)]  # or a million bad items would make a million errors

# Clients send these with the value that asks for nothing, which is the only one that we can honour.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    "best_of": (1,),
    "echo": (False,),
    "store": (False,),
    "suffix": ("",),
    "use_beam_search": (False,),
    "length_penalty": (1,),
    "include_stop_str_in_output": (False,),
    "skip_special_tokens": (True,),
    "modalities": (["text"],),
    "service_tier": ("auto", "default"),
}

# Checked before anything looks at the items.
_SIZES = {
    "stop": (limits.MAX_STOP_STRINGS, "strings"),
    "stop_token_ids": (limits.MAX_STOP_TOKENS, "entries"),
    "logit_bias": (limits.MAX_LOGIT_BIASES, "entries"),
    "messages": (limits.MAX_MESSAGES, "entries"),
    "tools": (limits.MAX_TOOLS, "entries"),
}
_TOO_MANY_CHOICES = f"n, times the number of prompts, must be at most {limits.MAX_CHOICES}"


class Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)


class StreamOptions(Strict):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None
    include_obfuscation: Literal[False] | None = None


class JsonSchema(Strict):
    name: str = ""
    description: str | None = None
    definition: dict[str, Any] = Field(alias="schema")
    strict: bool | None = None


class ResponseFormat(Strict):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


class Body(Strict):
    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    user: str | None = None
    n: int = 1
    max_tokens: int | None = None
    stop: str | Items[str] = []
    seed: int | None = Field(None, ge=-SEEDS // 2, lt=SEEDS)
    temperature: float | None = None
    top_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: dict[str, Any] = {}
    response_format: ResponseFormat | None = None
    # vLLM's extensions
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    min_tokens: int | None = None
    ignore_eos: bool = False
    stop_token_ids: Items[int] = []
    return_token_ids: bool = False

    def request(self, prompt: Prompt, max_tokens: int | None, logprobs: int | None, schema: Any = None) -> Request:
        sampling: Any = {name: getattr(self, name, None) for name in SamplingOptions.__annotations__}
        schema = self._schema() if schema is None else schema
        sampling |= {
            # -1 switches each of these off in vLLM and llama.cpp.
            "top_k": 0 if self.top_k == -1 else self.top_k,
            "seed": None if self.seed in (None, -1) else (self.seed or 0) % SEEDS,
            "logit_bias": self._logit_bias(),
            "logprobs": logprobs,
            "json_schema": None if schema is None else _as_text(schema),
        }
        given: Any = {name: value for name, value in sampling.items() if value is not None}
        stop = [self.stop] if isinstance(self.stop, str) else self.stop
        return Request(
            prompt, given, max_tokens, [text for text in stop if text], self.stop_token_ids, self.ignore_eos, self.n
        )

    def _schema(self) -> Any:
        if not self.response_format or self.response_format.type == "text":
            return None
        if self.response_format.type == "json_object":
            return {"type": "object"}
        if not self.response_format.json_schema:
            raise InvalidRequestError("response_format.json_schema is missing")
        return self.response_format.json_schema.definition

    def _logit_bias(self) -> dict[int, float]:
        require(
            all(
                key.isdecimal() and len(key) < 10 and type(bias) in (int, float)
                for key, bias in self.logit_bias.items()
            ),
            "logit_bias must map token ids to numbers",
        )
        return {int(key): bias for key, bias in self.logit_bias.items()}


class CompletionBody(Body):
    prompt: str | Items[int] | Items[str] | Items[Items[int]]
    logprobs: int | None = None

    def requests(self) -> list[Request]:
        batched = isinstance(self.prompt, list) and self.prompt and not isinstance(self.prompt[0], int)
        prompts: Any = self.prompt if batched else [self.prompt]
        require(len(prompts) * max(self.n, 1) <= limits.MAX_CHOICES, _TOO_MANY_CHOICES)
        max_tokens = 16 if self.max_tokens is None else self.max_tokens  # OpenAI's default
        first = self.request(prompts[0], max_tokens, self.logprobs)
        return [replace(first, prompt=prompt) for prompt in prompts]


class Function(Strict):
    name: str = Field(min_length=1)
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class Tool(Strict):
    type: Literal["function"]
    function: Function


class ChatBody(Body):
    messages: Items[dict[str, Any]]
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: int | None = Field(None, ge=0, le=limits.MAX_LOGPROBS)
    tools: Items[Tool] = []
    tool_choice: Literal["none", "auto", "required"] | Tool = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: dict[str, Any] = {}
    add_generation_prompt: bool = True


def parse_body(kind: type[B], data: bytes) -> B:
    fields = parse_json(data, "the body")
    require(isinstance(fields, dict), "the body must be a JSON object")
    _require_within_limits(fields)
    try:
        json.dumps(fields, ensure_ascii=False).encode()  # finds a lone surrogate, wherever it is
    except (ValueError, RecursionError) as error:
        raise InvalidRequestError(f"the body is not valid JSON in UTF-8: {error}") from None
    given = {name: value for name, value in fields.items() if value is not None and value not in _NEUTRAL.get(name, ())}
    if (unknown := next((name for name in given if name not in kind.model_fields), None)) is not None:
        raise InvalidRequestError(f"{unknown[:100]} is not supported")
    try:
        return kind.model_validate(given)
    except ValidationError as error:
        first = error.errors(include_input=False)[0]
        # A union adds its members' names to the path.
        path = [str(part) for part in first["loc"] if part not in ("str", "Tool") and "[" not in str(part)]
        problem = " is not supported" if first["type"] == "extra_forbidden" else f": {first['msg']}"
        raise InvalidRequestError(".".join(path)[:100] + problem) from None


def _require_within_limits(fields: dict[str, Any]) -> None:
    for name, (limit, unit) in _SIZES.items():
        if isinstance(fields.get(name), list | dict):
            require_at_most(limit, fields[name], name, unit)
    prompts = fields.get("prompt")
    if isinstance(prompts, list) and prompts and not isinstance(prompts[0], int):
        require(len(prompts) <= limits.MAX_CHOICES, _TOO_MANY_CHOICES)
    # A prompt's token ids are many, and flat.
    others = {name: value for name, value in fields.items() if name != "prompt"}
    require_bounded(others, "the body", limits.MAX_CHAT_DEPTH, limits.MAX_CHAT_VALUES)


def _as_text(schema: Any) -> str:
    """No longer than the client wrote it, since its size has a limit."""
    text = json.dumps(schema, separators=(",", ":"), ensure_ascii=False)
    validate_schema(text)
    return text
