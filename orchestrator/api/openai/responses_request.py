# ruff: noqa: RUF012  (pydantic copies a default)
"""From the body of OpenAI's /v1/responses to a request."""

from typing import Any, Literal

from pydantic import Field

from draftwire.errors import FieldError, InvalidRequestError, require
from draftwire.generation import Chat, Request, Tool, ToolChoice
from orchestrator.api.bodies import Items, Json, Strict, text_field, text_of_parts
from orchestrator.api.chats import ChatLike, call_message
from orchestrator.api.openai.schemas import Function

_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant"}
_STATELESS = "is not supported, since this server stores nothing: send the whole conversation in input"


class FunctionTool(Function):
    ignored = frozenset({"defer_loading"})

    type: Literal["function"]


class AllowedTools(Strict):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: Items[FunctionTool] = Field(min_length=1)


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

    effort: str | None = None


class ResponsesBody(ChatLike):
    ignored = ChatLike.ignored | {"max_tool_calls", "client_metadata"}  # the first is for built-in tools
    neutral = ChatLike.neutral | {
        "background": (False,),
        "truncation": ("disabled",),
        "top_logprobs": (0,),
    }
    synonyms = ChatLike.synonyms | {"max_output_tokens": "max_tokens"}

    input: str | Items[Json] = []
    instructions: str | None = None
    n: Literal[1] = 1
    tools: Items[FunctionTool] = []
    tool_choice: Literal["none", "auto", "required"] | FunctionTool | AllowedTools = "auto"
    parallel_tool_calls: bool = True
    text: Text = Text()
    reasoning: Reasoning = Reasoning()
    include: Items[str] = []
    previous_response_id: Any = None
    conversation: Any = None

    def as_request(self) -> Request:
        for name in ("previous_response_id", "conversation"):
            if getattr(self, name):
                raise FieldError(f"{name} {_STATELESS}", name, "unsupported_parameter")
        require("message.output_text.logprobs" not in self.include, "include: logprobs are not supported on this route")
        items = [{"role": "user", "content": self.input}] if isinstance(self.input, str) else self.input
        choice, allowed = self._tool_choice()
        chat = Chat(
            _messages(items, self.instructions),
            self.variables(self.reasoning.effort, verbosity=self.text.verbosity),
            [Tool(tool.name, tool.description, tool.parameters, tool.strict) for tool in self.tools],
            choice,
            [tool.name for tool in allowed],
            self.parallel_tool_calls and not isinstance(self.tool_choice, FunctionTool),
        )
        return self.request(chat, self.max_tokens, None)

    def answer_format(self) -> Json:
        wanted = self.text.format
        require(wanted.type != "json_schema" or wanted.definition is not None, "text.format.schema is missing")
        schema = wanted.definition if wanted.type == "json_schema" else {"type": "object"}
        return (
            super().answer_format() if wanted.type == "text" else {"json_schema": schema, "strict": bool(wanted.strict)}
        )

    def _tool_choice(self) -> tuple[ToolChoice, list[FunctionTool]]:
        choice = self.tool_choice
        if isinstance(choice, AllowedTools):
            return choice.mode, choice.tools
        return ("required", [choice]) if isinstance(choice, FunctionTool) else (choice, [])


def _messages(items: list[Json], instructions: str | None) -> list[Json]:
    """A turn of the assistant's is several items here. Many templates take only one system message."""
    messages: list[Json] = [{"role": "system", "content": [instructions]}] if instructions else []
    for index, item in enumerate(items):
        role, key, value = _read_item(item, f"input.{index}")
        if not (messages and messages[-1]["role"] == role and role in ("system", "assistant")):
            messages.append({"role": role, "content": []})
        messages[-1].setdefault(key, []).append(value)
        if role == "tool":
            messages[-1]["tool_call_id"] = text_field(item, "call_id", f"input.{index}")
    texts = ("content", "reasoning")
    return [each | {key: "\n\n".join(each[key]) for key in texts if key in each} for each in messages]


def _read_item(item: Json, where: str) -> tuple[str, str, Any]:
    """The role of its message, and what it adds to which of that message's fields."""
    match kind := item.get("type") or "message":
        case "message":
            require(str(item.get("role")) in _ROLES, f"{where}.role must be one of {', '.join(_ROLES)}")
            return _ROLES[item["role"]], "content", text_of_parts(item.get("content"), f"{where}.content")
        case "reasoning":
            return "assistant", "reasoning", text_of_parts(item.get("content") or item.get("summary") or [], where)
        case "function_call":
            fields = (text_field(item, name, where) for name in ("call_id", "name", "arguments"))
            return "assistant", "tool_calls", call_message(*fields)
        case "function_call_output":
            return "tool", "content", text_of_parts(item.get("output"), f"{where}.output")
    problem = _STATELESS if kind == "item_reference" else "is not supported"
    raise InvalidRequestError(f"{where}: an item of type {str(kind)[:100]} {problem}")
