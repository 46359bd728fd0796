# ruff: noqa: RUF012  (pydantic copies a default)
"""From the body of Anthropic's /v1/messages to a request."""

from typing import Literal

from pydantic import Field

from draftwire.errors import require
from draftwire.generation import Chat, Request, Tool, ToolChoice
from orchestrator.api.bodies import Items, Json, Strict, text_field, text_of_parts, type_of
from orchestrator.api.chats import ChatLike, call_message, thinking_switches

_CHOICES: dict[str, ToolChoice] = {"auto": "auto", "none": "none", "any": "required", "tool": "required"}
_KEEP_ALL_THINKING = {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]}


class Message(Strict):
    role: Literal["user", "assistant", "system"]
    content: str | Items[Json]


class CustomTool(Strict):
    ignored = frozenset({"cache_control", "defer_loading", "eager_input_streaming"})

    type: Literal["custom"] = "custom"
    name: str = Field(min_length=1)
    description: str | None = None
    input_schema: Json
    strict: bool | None = None


class Choice(Strict):
    type: Literal["auto", "none", "any", "tool"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class Thinking(Strict):
    ignored = frozenset({"display"})

    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: int | None = Field(None, ge=0)


class Format(Strict):
    type: Literal["json_schema"]
    definition: Json = Field(alias="schema")


class OutputConfig(Strict):
    effort: str | None = None
    format: Format | None = None


class MessagesBody(ChatLike):
    ignored = ChatLike.ignored | {"cache_control", "inference_geo", "speed", "diagnostics", "user_profile_id"}
    neutral = ChatLike.neutral | {"context_management": (_KEEP_ALL_THINKING, {"edits": []}, {})}
    synonyms = ChatLike.synonyms | {"stop_sequences": "stop"}

    messages: Items[Message]
    system: str | Items[Json] = ""
    n: Literal[1] = 1
    tools: Items[CustomTool] = []
    tool_choice: Choice = Choice()
    thinking: Thinking | None = None
    output_config: OutputConfig = OutputConfig()
    output_format: Format | None = None

    def as_request(self) -> Request:
        system = text_of_parts(self.system, "system")
        messages = [{"role": "system", "content": system}] if system else []
        for index, message in enumerate(self.messages):
            messages += _turns(message, f"messages.{index}.content")
        thinking: Json = {}
        if self.thinking:
            thinking = thinking_switches(self.thinking.type != "disabled")
            thinking["thinking_budget"] = self.thinking.budget_tokens
        choice = self.tool_choice
        chat = Chat(
            messages,
            self.variables(self.output_config.effort, **thinking),
            [Tool(tool.name, tool.description, tool.input_schema, tool.strict) for tool in self.tools],
            _CHOICES[choice.type],
            [choice.name] if choice.type == "tool" else [],
            not choice.disable_parallel_tool_use and choice.type != "tool",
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


def _turns(message: Message, where: str) -> list[Json]:
    """The results in a user's message are turns of their own, in front of its text."""
    if isinstance(message.content, str):
        return [{"role": message.role, "content": message.content}]
    results, thoughts, calls, texts = [], [], [], []
    for block in message.content:
        match message.role, type_of(block):
            case "user", "tool_result":
                results.append(_result(block, where))
            case "assistant", "thinking":
                thoughts.append(text_field(block, "thinking", where))
            case "assistant", "tool_use":
                require(isinstance(block.get("input"), dict), f"{where}: the input of a tool_use must be an object")
                calls.append(
                    call_message(text_field(block, "id", where), text_field(block, "name", where), block["input"])
                )
            case "assistant", "redacted_thinking":
                pass  # only the service that wrote it can read it
            case _:
                texts.append(block)
    others = {name: value for name, value in (("reasoning", "\n".join(thoughts)), ("tool_calls", calls)) if value}
    turn = {"role": message.role, "content": text_of_parts(texts, where), **others}
    return results if results and not texts else [*results, turn]


def _result(block: Json, where: str) -> Json:
    text = text_of_parts(block.get("content") or "", where)
    content = f"Error: {text}" if block.get("is_error") else text  # templates have no other place for it
    return {"role": "tool", "tool_call_id": text_field(block, "tool_use_id", where), "content": content}
