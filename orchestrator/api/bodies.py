"""What the bodies of all the HTTP requests share. A field that is not declared, or ignored, is refused by name."""

import json
import re
from collections.abc import Iterable
from typing import Annotated, Any, ClassVar, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from draftwire import limits
from draftwire.errors import FieldError, InvalidRequestError, require, require_at_most
from draftwire.generation import Finish, Prompt, Request
from draftwire.json_limits import parse_json, require_bounded, schema_text
from draftwire.sampling import CONSTRAINTS, SEEDS, SamplingOptions
from orchestrator.api.end_user import end_user
from orchestrator.api.neutral import NEUTRAL, Neutral
from orchestrator.api.request_size import require_short_json

T = TypeVar("T")
B = TypeVar("B", bound="Strict")

Json = dict[str, Any]
Items = Annotated[list[T], Field(fail_fast=True)]  # or a million bad items would make a million errors

# Checked before anything looks at the items.
_SIZES = {
    "stop": (limits.MAX_STOP_STRINGS, "strings"),
    "stop_sequences": (limits.MAX_STOP_STRINGS, "strings"),
    "stop_token_ids": (limits.MAX_STOP_TOKENS, "entries"),
    "logit_bias": (limits.MAX_LOGIT_BIASES, "entries"),
    "allowed_token_ids": (limits.MAX_ALLOWED_TOKENS, "entries"),
    "bad_words": (limits.MAX_BAD_WORDS, "entries"),
    "messages": (limits.MAX_MESSAGES, "entries"),
    "input": (limits.MAX_MESSAGES, "entries"),
    "input_extra": (limits.MAX_SOURCE_FILES, "entries"),
    "tools": (limits.MAX_TOOLS, "entries"),
}
_SPECULATION_FIGURES = ("rounds", "draft_tokens", "accepted_tokens")
TOO_MANY_CHOICES = f"n, times the number of prompts, must be at most {limits.MAX_CHOICES}"


def _describe_undeclared(schema: Json, kind: Any) -> None:
    """Or the published schema would forbid fields that are accepted."""
    undeclared: Json = {name: {"description": "Ignored."} for name in sorted(kind.ignored)}
    undeclared |= {name: {"enum": list(values)} for name, values in kind.neutral.items()}
    undeclared |= {name: {"description": f"The same as {own}."} for name, own in kind.synonyms.items()}
    schema["properties"] |= {name: each for name, each in undeclared.items() if name not in schema["properties"]}


def _whole_as_int(value: Any) -> Any:
    """Tools such as pandas write 20 as 20.0. A float past 2**53 may have lost digits, so it stays one."""
    if isinstance(value, float) and value.is_integer() and abs(value) <= 2**53:
        return int(value)
    return value


class Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, json_schema_extra=_describe_undeclared)

    ignored: ClassVar[frozenset[str]] = frozenset()  # they cannot change the answer
    neutral: ClassVar[Neutral] = {}  # they can, but not with these values
    synonyms: ClassVar[dict[str, str]] = {}  # other servers' names for a field

    @model_validator(mode="before")
    @classmethod
    def _tidy(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        known = {field.alias or name for name, field in cls.model_fields.items()}
        given: Json = {}
        for name, value in fields.items():
            if value is None or name in cls.ignored or value in cls.neutral.get(name, ()):
                continue
            own = str(cls.synonyms.get(name, name))
            if own == name or fields.get(own) is None:
                given[own] = _whole_as_int(value)
        surplus = [name for name in given if name not in known][1:]  # one is enough to refuse
        for name in surplus:
            del given[name]
        return given


class StreamOptions(Strict):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None
    include_obfuscation: bool | None = None  # padding against eavesdroppers, which is not added


class JsonSchema(Strict):
    name: str = ""
    description: str | None = None
    definition: dict[str, Any] = Field(alias="schema")
    strict: bool | None = None


class ResponseFormat(Strict):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None

    def constraint(self) -> Json:
        if self.type != "json_schema":
            return {"json_schema": {"type": "object"}} if self.type == "json_object" else {}
        if not self.json_schema:
            raise InvalidRequestError("response_format.json_schema is missing")
        return {"json_schema": self.json_schema.definition, "strict": bool(self.json_schema.strict)}


class StructuredOutputs(Strict):
    ignored = frozenset({"disable_fallback"})
    neutral = dict.fromkeys(("disable_any_whitespace", "disable_additional_properties"), (False,))

    json_schema: dict[str, Any] | str | None = Field(default=None, alias="json")
    json_object: bool = False
    regex: str | None = None
    choice: Items[str] | None = None
    grammar: str | None = None


class Prediction(Strict):
    type: Literal["content"]
    content: str | Items[Json]


class CacheOptions(Strict):
    ignored = frozenset({"mode", "ttl", "comparison_response_id"})
    neutral = {"prewarm": (False,)}


class Body(Strict):
    ignored = frozenset(
        {"store", "service_tier", "priority", "request_id", "cache_prompt", "id_slot"}
        | {"prompt_cache_key", "prompt_cache_retention", "session_id", "guided_decoding_backend"}
    )
    neutral = NEUTRAL
    synonyms: ClassVar[dict[str, str]] = {
        "n_predict": "max_tokens",
        "repeat_penalty": "repetition_penalty",
        "grammar": "guided_grammar",
        "json_schema": "guided_json",
    }

    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    user: str | None = None
    safety_identifier: str | None = None
    metadata: Json = {}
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
    prediction: Prediction | None = None
    prompt_cache_options: CacheOptions | None = None
    # vLLM's extensions
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    min_tokens: int | None = None
    ignore_eos: bool = False
    stop_token_ids: Items[int] = []
    allowed_token_ids: Items[int] | None = Field(None, min_length=1)
    bad_words: Items[str] = []
    return_token_ids: bool = False
    prompt_logprobs: int | None = None
    cache_salt: str = ""
    skip_special_tokens: bool = True
    add_special_tokens: bool | None = None
    include_stop_str_in_output: bool = False
    truncate_prompt_tokens: int | None = None
    thinking_token_budget: int | None = Field(None, ge=-1)
    structured_outputs: StructuredOutputs = StructuredOutputs()
    guided_json: dict[str, Any] | str | None = None
    guided_regex: str | None = None
    guided_choice: Items[str] | None = None
    guided_grammar: str | None = None
    # Ours
    num_speculative_tokens: int | None = None

    def request(self, prompt: Prompt, max_tokens: int | None, logprobs: int | None, schema: Any = None) -> Request:
        sampling: Any = {name: getattr(self, name, None) for name in SamplingOptions.__annotations__}
        sampling |= self._constraint() if schema is None else {"json_schema": schema_text(schema)}
        sampling |= {
            # -1 switches each of these off in vLLM and llama.cpp.
            "top_k": 0 if self.top_k == -1 else self.top_k,
            "seed": None if self.seed in (None, -1) else (self.seed or 0) % SEEDS,
            "logit_bias": self._logit_bias(),
            "allowed_token_ids": self.allowed_token_ids and tuple(self.allowed_token_ids),
            "logprobs": logprobs,
        }
        given: Any = {name: value for name, value in sampling.items() if value is not None}
        stop = [self.stop] if isinstance(self.stop, str) else self.stop
        return Request(
            prompt,
            sampling=given,
            max_tokens=None if max_tokens == -1 else max_tokens,
            stop=[text for text in stop if text],
            stop_token_ids=self.stop_token_ids,
            ignore_eos=self.ignore_eos,
            n=self.n,
            echo=self.return_token_ids,
            prompt_logprobs=self.prompt_logprobs,
            prediction=text_of_parts(self.prediction.content, "prediction.content", "") if self.prediction else "",
            cache_salt=self.cache_salt,
            skip_special_tokens=self.skip_special_tokens,
            add_special_tokens=self.add_special_tokens,
            include_stop_str_in_output=self.include_stop_str_in_output,
            truncate_prompt_tokens=self.truncate_prompt_tokens,
            num_speculative_tokens=self.num_speculative_tokens,
            thinking_token_budget=self.thinking_budget(),
            bad_words=self.bad_words,
            model=self.model or "",
            user=end_user(self.user, self.safety_identifier, str(self.metadata.get("user_id") or "")),
        )

    def thinking_budget(self) -> int | None:
        return None if self.thinking_token_budget == -1 else self.thinking_token_budget

    def answer_format(self) -> Json:
        """The sampling fields for the format that the dialect's own field asks for."""
        return self.response_format.constraint() if self.response_format else {}

    def _constraint(self) -> Json:
        structured = self.structured_outputs
        guided = self.guided_json, self.guided_regex, self.guided_choice, self.guided_grammar
        candidates = [
            self.answer_format(),
            {"json_schema": {"type": "object"}} if structured.json_object else {},
            *({name: getattr(structured, name)} for name in CONSTRAINTS),
            *({name: value} for name, value in zip(CONSTRAINTS, guided, strict=True)),
        ]
        given = [each for each in candidates if any(value is not None for value in each.values())]
        require(len(given) <= 1, "only one of response_format, structured_outputs and guided_* may hold the output")
        constraint = given[0] if given else {}
        require(constraint.get("choice") != [], "the list of choices is empty")
        schema = constraint.get("json_schema")
        return constraint | {"json_schema": schema_text(schema)} if isinstance(schema, dict) else constraint

    def _logit_bias(self) -> dict[int, float]:
        require(
            all(
                key.isdecimal() and len(key) < 10 and type(bias) in (int, float)
                for key, bias in self.logit_bias.items()
            ),
            "logit_bias must map token ids to numbers",
        )
        return {int(key): bias for key, bias in self.logit_bias.items()}


def parse_body(kind: type[B], data: bytes) -> B:
    require_short_json(data)
    fields = parse_json(data, "the body")
    require(isinstance(fields, dict), "the body must be a JSON object")
    _require_within_limits(fields)
    try:
        json.dumps(fields, ensure_ascii=False).encode()  # finds a lone surrogate, wherever it is
    except (ValueError, RecursionError) as error:
        raise InvalidRequestError(f"the body is not valid JSON in UTF-8: {error}") from None
    return validated(kind, fields)


def validated(kind: type[B], fields: Any, where: str = "") -> B:
    """`where` is the path of the fields within the body."""
    try:
        return kind.model_validate(fields)
    except ValidationError as error:
        raise _field_error(error.errors(include_input=False)[0], where) from None


def speculation_usage(finishes: Iterable[Finish | None]) -> Json:
    """What every dialect's usage says of drafting, over the choices that have finished."""
    figures = [finish.acceptance for finish in finishes if finish]
    totals = {name: sum(getattr(each, name) for each in figures) for name in _SPECULATION_FIGURES}
    return {"speculation": totals} if figures else {}


def text_of_parts(content: Any, where: str, separator: str = "\n") -> str:
    """From text, or from a list of any dialect's text parts."""
    if isinstance(content, str):
        return content
    require(isinstance(content, list), f"{where} must be text or a list of parts")
    texts = []
    for part in content:
        kind = type_of(part)
        supported = kind in ("text", "refusal", "input_text", "output_text", "reasoning_text", "summary_text")
        require(supported, f"{where}: a part of type {kind} is not supported")
        texts.append(text_field(part, "refusal" if kind == "refusal" else "text", where))
    return separator.join(texts)


def type_of(part: Any) -> str:
    return str(part.get("type") if isinstance(part, dict) else None)[:100]


def text_field(part: Json, name: str, where: str) -> str:
    require(isinstance(part.get(name), str), f"{where}: a part of type {type_of(part)} needs its {name}")
    return str(part[name])


def _field_error(error: Any, where: str) -> FieldError:
    # A union adds its members' names to the path.
    steps = [str(step) for step in error["loc"] if not re.search(r"^str$|^[A-Z][a-z]+[A-Z]|^Tool$|\[", str(step))]
    path = ".".join([where, *steps] if where else steps)[:100]
    if error["type"] == "extra_forbidden":
        return FieldError(f"{path} is not supported", path, "unsupported_parameter")
    code = "missing_required_parameter" if error["type"] == "missing" else "invalid_value"
    return FieldError(f"{path}: {error['msg']}", path, code)


def _require_within_limits(fields: Json) -> None:
    for name, (limit, unit) in _SIZES.items():
        if isinstance(fields.get(name), list | dict):
            require_at_most(limit, fields[name], name, unit)
    prompts = fields.get("prompt")
    if isinstance(prompts, list) and prompts and not isinstance(prompts[0], int):
        require(len(prompts) <= limits.MAX_CHOICES, TOO_MANY_CHOICES)
    # A prompt's token ids are many, and flat.
    others = {name: value for name, value in fields.items() if name not in ("prompt", "tokens")}
    require_bounded(others, "the body", limits.MAX_CHAT_DEPTH, limits.MAX_CHAT_VALUES)
