"""What a client asks for and receives. generation.proto describes each field."""

import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from draftwire.errors import FieldError, UnknownModelError, require
from draftwire.info import Load, ModelInfo
from draftwire.logprobs import TokenLogprobs
from draftwire.sampling import SamplingOptions

ToolChoice = Literal["auto", "none", "required"]


@dataclass(frozen=True)
class Tool:
    name: str
    description: str | None = None
    parameters: Mapping[str, Any] | None = None  # a JSON schema
    strict: bool | None = None


@dataclass(frozen=True)
class Chat:
    """A conversation. A message has a `role` and a `content`, and may have a `reasoning`, `tool_calls` in OpenAI's
    shape, or a `tool_call_id`. A content is a text, or a list of texts and `Image`s.
    """

    messages: Sequence[Mapping[str, Any]]
    template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    tools: Sequence[Tool] = ()
    tool_choice: ToolChoice = "auto"
    allowed_tools: Sequence[str] = ()
    parallel_tool_calls: bool = True
    continue_final_message: bool = False
    raw_output: bool = False

    def callable_tools(self) -> list[Tool]:
        known, allowed = {tool.name for tool in self.tools}, set(self.allowed_tools)
        for name in self.allowed_tools:
            require(name in known, f"tool_choice names {name[:100]}, which is not among the tools")
        require(self.tools or self.tool_choice != "required", "tool_choice is required, but there are no tools")
        return [tool for tool in self.tools if self.tool_choice != "none" and (not allowed or tool.name in allowed)]


@dataclass(frozen=True)
class SourceFile:
    name: str
    text: str


@dataclass(frozen=True)
class Infill:
    """A gap in a file: the text before the cursor, and the text after it."""

    prefix: str
    suffix: str
    files: Sequence[SourceFile] = ()
    min_indent: int = 0
    max_milliseconds: int = 0


Prompt = str | Chat | Infill | Sequence[int]


@dataclass(frozen=True)
class Request:
    prompt: Prompt
    sampling: SamplingOptions = field(default_factory=lambda: SamplingOptions())
    max_tokens: int | None = None
    stop: Sequence[str] = ()
    stop_token_ids: Sequence[int] = ()
    ignore_eos: bool = False
    n: int = 1
    echo: bool = False
    prompt_logprobs: int | None = None
    prediction: str = ""
    cache_salt: str = ""
    skip_special_tokens: bool = True
    add_special_tokens: bool | None = None
    include_stop_str_in_output: bool = False
    truncate_prompt_tokens: int | None = None
    num_speculative_tokens: int | None = None
    thinking_token_budget: int | None = None
    bad_words: Sequence[str] = ()
    model: str = ""
    user: str = ""  # the end user, if the client names one
    client: str = ""  # who sent it: set by the server from the key, certificate or address, and never by the body


@dataclass(frozen=True)
class Usage:
    prompt_tokens: int = 0
    completion_tokens: int = 0
    cached_tokens: int = 0
    reasoning_tokens: int = 0
    accepted_prediction_tokens: int = 0
    rejected_prediction_tokens: int = 0


@dataclass
class Acceptance:
    rounds: int = 0
    drafts: int = 0
    draft_tokens: int = 0
    accepted_tokens: int = 0

    def add_round(self, proposed: int, accepted: int) -> None:
        self.rounds += 1
        self.drafts += proposed > 0
        self.draft_tokens += proposed
        self.accepted_tokens += accepted


FinishReason = Literal["stop", "length"]


@dataclass(frozen=True)
class Finish:
    reason: FinishReason
    seed: int
    usage: Usage
    acceptance: Acceptance
    stop_string: str = ""
    context_full: bool = False  # the model's context ended it, before `max_tokens` did


PartKind = Literal["content", "reasoning", "call", "arguments"]


@dataclass(frozen=True)
class Part:
    """A piece of the output. A `call` has a tool's name as its text, and its `arguments` follow it."""

    kind: PartKind
    text: str
    call_id: str = ""


@dataclass(frozen=True)
class Call:
    id: str
    name: str
    arguments: str  # JSON, unless the output was cut off


def text_of(parts: Iterable[Part], kind: PartKind) -> str:
    return "".join(part.text for part in parts if part.kind == kind)


def calls_of(parts: Iterable[Part]) -> list[Call]:
    """The calls in all the parts of a choice."""
    calls: list[tuple[Part, list[str]]] = []
    for part in parts:
        if part.kind == "call":
            calls.append((part, []))
        elif part.kind == "arguments":
            calls[-1][1].append(part.text)
    return [Call(start.call_id, start.text, "".join(arguments)) for start, arguments in calls]


@dataclass(frozen=True)
class Echo:
    token_ids: tuple[int, ...]
    text: str
    logprobs: tuple[TokenLogprobs, ...] = ()  # the first token's is NaN


@dataclass(frozen=True)
class Chunk:
    """The next output of choice `index`: a round's, or on a busy server several rounds'. Its last has a `finish`."""

    index: int
    text: str
    token_ids: tuple[int, ...]
    logprobs: tuple[TokenLogprobs, ...] = ()
    drafted_tokens: int = 0
    drafted_characters: int = 0
    finish: Finish | None = None
    usage: Usage = Usage()
    parts: tuple[Part, ...] = ()
    echo: Echo | None = None
    seen_at: float = field(default_factory=time.monotonic, compare=False, repr=False)  # by this process


ReplicaState = Literal["serving", "draining", "unavailable", "refused"]


@dataclass(frozen=True)
class ReplicaInfo:
    address: str
    problem: str
    model: ModelInfo
    load: Load
    state: ReplicaState = "serving"


@dataclass(frozen=True)
class ServerInfo:
    model: ModelInfo
    has_chat_template: bool
    targets: tuple[ReplicaInfo, ...]
    drafters: tuple[ReplicaInfo, ...]
    running: int
    waiting: int
    acceptance: Acceptance
    generated_tokens: int = 0
    speedup: float | None = None
    resting: str = ""
    target_failovers: int = 0
    draft_failovers: int = 0
    names: tuple[str, ...] = ()
    models: tuple["ServerInfo", ...] = ()
    accepted_by_position: tuple[int, ...] = ()

    def for_model(self, name: str | None) -> "ServerInfo":
        """The part of it for the model that a request with this name gets. Until a target has answered, all of it."""
        if not self.models:
            return self
        name = choose_model(name, {each.model.name: each.names for each in self.models})
        return min((each for each in self.models if name in each.names), key=lambda each: each.names.index(name))


def choose_model(name: str | None, models: Mapping[str, Sequence[str]]) -> str:
    """The name that a request goes by. `models` has each one's own, with all that it answers to."""
    listed = ", ".join(models)
    if not name and len(models) > 1:
        problem = f"this server has several models, so the request must name one: {listed}"
        raise FieldError(problem, "model", "missing_required_parameter")
    if name and not any(name in names for names in models.values()):
        raise UnknownModelError(f"the model {name[:200]} does not exist; this server has {listed}")
    return name or next(iter(models))
