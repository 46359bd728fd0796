# ruff: noqa: RUF012  (pydantic copies a default)
"""From the body of OpenAI's /v1/responses to a request."""

from functools import cached_property
from typing import Any, Literal

from pydantic import Field

from draftwire.errors import FieldError, InvalidRequestError, require
from draftwire.generation import Chat, Request, ToolChoice
from draftwire.images.content import joined
from orchestrator.api.bodies import Items, Json, Strict, text_field, text_of_parts, type_of, validated
from orchestrator.api.chats import ChatLike, call_message, content_of_parts
from orchestrator.api.openai.responses_tools import CUSTOM_ARGUMENT, SEARCH, Toolbox, function_name, is_hosted

_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant"}
_STATELESS = "is not supported, since this server stores nothing: send the whole conversation in input"
# How templates that drop the thinking of earlier turns are told to keep it.
_KEEP_THINKING = {"preserve_thinking": True, "clear_thinking": False, "drop_thinking": False}


class AllowedTools(Strict):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: Items[Json] = Field(min_length=1)


class Format(Strict):
    type: Literal["text", "json_object", "json_schema"] = "text"
    name: str | None = None
    description: str | None = None
    definition: Json | None = Field(default=None, alias="schema")
    strict: bool | None = None


class Text(Strict):
    format: Format = Format()
    verbosity: str | None = None


class Reasoning(Strict):
    ignored = frozenset({"summary", "generate_summary"})  # the thinking itself is given
    neutral = {"mode": ("standard",), "experimental": ({},)}

    effort: str | None = None
    context: Literal["auto", "current_turn", "all_turns"] = "auto"


class ResponsesBody(ChatLike):
    ignored = (
        ChatLike.ignored
        | {"client_metadata", "access_programs", "storage_routing", "image"}
        | {"max_tool_calls"}  # it counts only the calls of hosted tools
    )
    neutral = ChatLike.neutral | {
        "background": (False,),
        "background_options": ({}, {"completion_window": "soonest"}),
        "context_management": ([],),
        "truncation": ("disabled",),
        "top_logprobs": (0,),
    }
    synonyms = ChatLike.synonyms | {"max_output_tokens": "max_tokens"}

    input: str | Items[Json] = []
    instructions: str | None = None
    n: Literal[1] = 1
    tools: Items[Json] = []
    tool_choice: Literal["none", "auto", "required"] | Json = "auto"
    parallel_tool_calls: bool = True
    text: Text = Text()
    reasoning: Reasoning = Reasoning()
    include: Items[str] = []
    previous_response_id: Any = None
    conversation: Any = None

    @cached_property
    def toolbox(self) -> Toolbox:
        """`as_request` fills it."""
        return Toolbox()

    def as_request(self) -> Request:
        for name in ("previous_response_id", "conversation"):
            if getattr(self, name):
                raise FieldError(f"{name} {_STATELESS}", name, "unsupported_parameter")
        require("message.output_text.logprobs" not in self.include, "include: logprobs are not supported on this route")
        items = [{"role": "user", "content": self.input}] if isinstance(self.input, str) else self.input
        self.toolbox.add(self.tools, "tools")
        messages = _messages(items, self.instructions, self.toolbox)
        if self.reasoning.context == "current_turn":
            _drop_earlier_thinking(messages)
        keeping = _KEEP_THINKING if self.reasoning.context == "all_turns" else {}
        choice, allowed = self._tool_choice()
        names_one = isinstance(self.tool_choice, dict) and type_of(self.tool_choice) != "allowed_tools"
        chat = Chat(
            messages,
            template_kwargs=self.variables(self.reasoning.effort, verbosity=self.text.verbosity, **keeping),
            tools=self.toolbox.offered(),
            tool_choice=choice,
            allowed_tools=allowed,
            parallel_tool_calls=self.parallel_tool_calls and not names_one,
        )
        return self.request(chat, self.max_tokens, None)

    def answer_format(self) -> Json:
        wanted = self.text.format
        require(wanted.type != "json_schema" or wanted.definition is not None, "text.format.schema is missing")
        schema = wanted.definition if wanted.type == "json_schema" else {"type": "object"}
        return (
            super().answer_format() if wanted.type == "text" else {"json_schema": schema, "strict": bool(wanted.strict)}
        )

    def _tool_choice(self) -> tuple[ToolChoice, list[str]]:
        if isinstance(self.tool_choice, str):
            return self.tool_choice, []
        if type_of(self.tool_choice) != "allowed_tools":
            return "required", [self.toolbox.choose(self.tool_choice)]
        allowed = validated(AllowedTools, self.tool_choice, "tool_choice")
        # If all are hosted, choosing the first says so.
        references = [each for each in allowed.tools if not is_hosted(each)] or allowed.tools
        return allowed.mode, list(map(self.toolbox.choose, references))


def _messages(items: list[Json], instructions: str | None, toolbox: Toolbox) -> list[Json]:
    """A turn of the assistant's is several items here. Many templates take only one system message."""
    messages: list[Json] = [{"role": "system", "content": [instructions]}] if instructions else []
    for index, item in enumerate(items):
        if item.get("type") == "additional_tools":
            _load_tools(item, toolbox, f"input.{index}")
            continue
        role, key, value = _read_item(item, toolbox, f"input.{index}")
        if not (messages and messages[-1]["role"] == role and role in ("system", "assistant")):
            messages.append({"role": role, "content": []})
        messages[-1].setdefault(key, []).append(value)
        if role == "tool":
            messages[-1]["tool_call_id"] = text_field(item, "call_id", f"input.{index}")
    texts = ("content", "reasoning")
    return [each | {key: joined(each[key], "\n\n") for key in texts if key in each} for each in messages]


def _read_item(item: Json, toolbox: Toolbox, where: str) -> tuple[str, str, Any]:
    """The role of its message, and what it adds to which of that message's fields."""
    match kind := item.get("type") or "message":
        case "message":
            require(str(item.get("role")) in _ROLES, f"{where}.role must be one of {', '.join(_ROLES)}")
            return _ROLES[item["role"]], "content", content_of_parts(item.get("content"), f"{where}.content")
        case "reasoning":
            return "assistant", "reasoning", text_of_parts(item.get("content") or item.get("summary") or [], where)
        case "function_call":
            return "assistant", "tool_calls", _call(item, text_field(item, "arguments", where), where)
        case "custom_tool_call":
            return "assistant", "tool_calls", _call(item, {CUSTOM_ARGUMENT: text_field(item, "input", where)}, where)
        case "tool_search_call":
            return "assistant", "tool_calls", _call(item | {"name": SEARCH}, item.get("arguments"), where)
        case "function_call_output" | "custom_tool_call_output":
            return "tool", "content", content_of_parts(item.get("output"), f"{where}.output")
        case "tool_search_output":
            return "tool", "content", f"Tools now available: {', '.join(_load_tools(item, toolbox, where)) or 'none'}"
    problem = _STATELESS if kind == "item_reference" else "is not supported"
    raise InvalidRequestError(f"{where}: an item of type {str(kind)[:100]} {problem}")


def _call(item: Json, arguments: Any, where: str) -> Json:
    name = function_name(item.get("namespace"), text_field(item, "name", where))
    return call_message(text_field(item, "call_id", where), name, arguments)


def _load_tools(item: Json, toolbox: Toolbox, where: str) -> list[str]:
    require(isinstance(item.get("tools"), list), f"{where}.tools must be a list")
    return toolbox.add(item["tools"], f"{where}.tools", loaded=item["type"] == "tool_search_output")


def _drop_earlier_thinking(messages: list[Json]) -> None:
    last_user = max((index for index, each in enumerate(messages) if each["role"] == "user"), default=0)
    for message in messages[:last_user]:
        message.pop("reasoning", None)
