# ruff: noqa: RUF012  (pydantic copies a default)
"""From the body of Anthropic's /v1/messages to a request."""

import re
from typing import Literal

from pydantic import Field

from draftwire.errors import require
from draftwire.generation import Chat, Request, ToolChoice
from draftwire.images.content import Content, joined
from orchestrator.api.anthropic.messages_tools import Toolbox
from orchestrator.api.anthropic.signatures import thought_in
from orchestrator.api.bodies import Items, Json, Strict, text_field, text_of_parts, type_of
from orchestrator.api.chats import ChatLike, call_message, content_of_parts, thinking_switches

_CHOICES: dict[str, ToolChoice] = {"auto": "auto", "none": "none", "any": "required", "tool": "required"}
_KEEP_ALL_THINKING = [
    {"edits": [{"type": "clear_thinking_20251015", "keep": keep}]} for keep in ("all", {"type": "all"})
]
# Claude Code sends this header as its first system block. It changes with each session, and would spoil the cache.
_BILLING_HEADER = re.compile(r"\Ax-anthropic-billing-header:.*\n?")


class TurnConfig(Strict):
    effort: str | None = None


class Message(Strict):
    role: Literal["user", "assistant", "system"]
    content: str | Items[Json] = ""
    # Of a system message
    clear_at: Literal["never", "next_user_message"] = "never"
    output_config: TurnConfig = TurnConfig()


class Choice(Strict):
    type: Literal["auto", "none", "any", "tool"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class Thinking(Strict):
    ignored = frozenset({"block_binding"})  # what to do when a signature's check fails, and none is checked

    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: int | None = Field(None, ge=0)
    display: str = "summarized"


class Format(Strict):
    type: Literal["json_schema"]
    definition: Json = Field(alias="schema")


class OutputConfig(Strict):
    effort: str | None = None
    format: Format | None = None


class MessagesBody(ChatLike):
    ignored = (
        ChatLike.ignored
        | {"cache_control", "inference_geo", "speed", "diagnostics", "user_profile_id", "billing_policy"}
        | {"fallbacks", "fallback_credit_token"}  # for when a classifier stops the model, and there is none
    )
    neutral = ChatLike.neutral | {
        "context_management": (*_KEEP_ALL_THINKING, {"edits": []}, {}),
        "mcp_servers": ([],),
        "resumption": ({"type": "disabled"},),
    }
    synonyms = ChatLike.synonyms | {"stop_sequences": "stop"}

    messages: Items[Message]
    system: str | Items[Json] = ""
    n: Literal[1] = 1
    tools: Items[Json] = []
    tool_choice: Choice = Choice()
    thinking: Thinking | None = None
    output_config: OutputConfig = OutputConfig()
    output_format: Format | None = None

    def as_request(self) -> Request:
        toolbox, choice = Toolbox(self.tools), self.tool_choice
        messages = self._messages(toolbox)
        if choice.type == "tool":
            toolbox.load(choice.name)
        thinking: Json = {}
        if self.thinking:
            thinking = thinking_switches(self.thinking.type != "disabled")
            thinking["thinking_budget"] = self.thinking.budget_tokens
        chat = Chat(
            messages,
            template_kwargs=self.variables(self._effort(), **thinking),
            tools=toolbox.offered(),
            tool_choice=_CHOICES[choice.type],
            allowed_tools=[choice.name] if choice.type == "tool" else [],
            parallel_tool_calls=not choice.disable_parallel_tool_use and choice.type != "tool",
            # Here a last turn of the assistant's is the beginning of its reply.
            continue_final_message=bool(messages) and messages[-1]["role"] == "assistant",
        )
        return self.request(chat, self.max_tokens, None)

    def thinking_budget(self) -> int | None:
        if self.thinking and self.thinking.budget_tokens is not None:
            return self.thinking.budget_tokens
        return super().thinking_budget()

    def answer_format(self) -> Json:
        wanted = self.output_config.format or self.output_format
        return {"json_schema": wanted.definition} if wanted else super().answer_format()

    def _messages(self, toolbox: Toolbox) -> list[Json]:
        system = _BILLING_HEADER.sub("", text_of_parts(self.system, "system"))
        turns = [{"role": "system", "content": system}] if system else []
        last_user = max((index for index, each in enumerate(self.messages) if each.role == "user"), default=0)
        for index, message in enumerate(self.messages):
            if message.clear_at == "never" or index >= last_user:
                turns += _turns(message, toolbox, f"messages.{index}.content")
        return [turn for turn in turns if turn["content"] or turn["role"] != "system"]

    def _effort(self) -> str | None:
        """A system message may change it."""
        efforts = (message.output_config.effort for message in reversed(self.messages))
        return next(filter(None, efforts), self.output_config.effort)


def _turns(message: Message, toolbox: Toolbox, where: str) -> list[Json]:
    """The results in a user's message are turns of their own, in front of its text."""
    require("content" in message.model_fields_set or message.role == "system", f"{where} is missing")
    if isinstance(message.content, str):
        return [{"role": message.role, "content": message.content}]
    results, thoughts, calls = [], [], []
    contents: list[Content] = []
    for block in message.content:
        match message.role, type_of(block):
            case "user", "tool_result":
                results.append(_result(block, toolbox, where))
            case "assistant", "thinking":
                thoughts.append(text_field(block, "thinking", where) or thought_in(block.get("signature"), where))
            case "assistant", "tool_use":
                require(isinstance(block.get("input"), dict), f"{where}: the input of a tool_use must be an object")
                calls.append(
                    call_message(text_field(block, "id", where), text_field(block, "name", where), block["input"])
                )
            case "assistant", "redacted_thinking":
                pass  # only the service that wrote it can read it
            case "system", "tool_addition" | "tool_removal":
                contents.append(toolbox.change(block, where))
            case _:
                contents.append(_content(block, toolbox, where))
    others = {name: value for name, value in (("reasoning", "\n".join(thoughts)), ("tool_calls", calls)) if value}
    turn = {"role": message.role, "content": joined(contents), **others}
    return results if results and not contents else [*results, turn]


def _result(block: Json, toolbox: Toolbox, where: str) -> Json:
    given = block.get("content") or ""
    if isinstance(given, list):
        content = joined(_content(part, toolbox, where) for part in given)
    else:
        content = text_of_parts(given, where)
    if block.get("is_error") or block.get("status") == "failed":
        content = joined(["Error: ", content], "")  # templates have no other place for it
    return {"role": "tool", "tool_call_id": text_field(block, "tool_use_id", where), "content": content}


def _content(block: Json, toolbox: Toolbox, where: str) -> Content:
    match type_of(block):
        case "tool_reference":
            return toolbox.load(text_field(block, "tool_name", where))
        case "document" | "search_result":
            return _document(block, where)
    return content_of_parts([block], where)


def _document(block: Json, where: str) -> Content:
    """Its text, after whatever the client says about it."""
    kind, source = type_of(block), block.get("source") or {}
    require(block.get("citations") != {"enabled": True}, f"{where}: citations of a {kind} are not supported")
    if kind == "search_result":
        content = block.get("content")
    elif type_of(source) == "text":
        content = source.get("data")
    else:
        require(type_of(source) == "content", f"{where}: a document of type {type_of(source)} is not supported")
        content = source.get("content")
    about = [f"{key}: {block[key]}" for key in ("title", "source", "context") if isinstance(block.get(key), str)]
    return joined([f"<{kind}>", *about, content_of_parts(content, where), f"</{kind}>"])
