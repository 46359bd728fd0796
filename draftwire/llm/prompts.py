"""From the shapes in which vLLM takes prompts and conversations to the client's own."""

from collections.abc import Iterable, Mapping
from numbers import Integral
from typing import Any, NotRequired, TypedDict

from draftwire.errors import InvalidRequestError, require
from draftwire.generation import Chat, Infill, Prompt, Tool


class TextPrompt(TypedDict):
    prompt: str
    cache_salt: NotRequired[str]


class TokensPrompt(TypedDict):
    prompt_token_ids: list[int]
    cache_salt: NotRequired[str]


PromptType = Prompt | TextPrompt | TokensPrompt
Message = Mapping[str, Any]

_PROMPT_KEYS = ("prompt", "prompt_token_ids", "cache_salt")


def each_prompt(prompts: Any) -> list[Any]:
    """From one prompt, or from any collection of them."""
    if isinstance(prompts, str | Mapping | Chat | Infill):
        return [prompts]
    items = list(prompts)
    return [items] if items and isinstance(items[0], Integral) else items


def each_conversation(messages: Iterable[Any]) -> list[Any]:
    """From one list of messages, or from any collection of such lists."""
    items = [messages] if isinstance(messages, str | Mapping) else list(messages)
    return [items] if items and isinstance(items[0], str | Mapping) else items


def read_prompt(given: Any) -> Prompt:
    if isinstance(given, str | Chat | Infill):
        return given
    if isinstance(given, Mapping):
        for name, value in given.items():
            require(name in _PROMPT_KEYS or not value, f"a prompt's {name} is not supported")
        tokens = given.get("prompt_token_ids")
        return read_prompt(given.get("prompt") if tokens is None else tokens)
    if isinstance(given, Iterable):
        return list(given)
    raise InvalidRequestError(f"a prompt must be text or token ids, not {given!r:.100}")


def cache_salt_of(given: Any) -> str:
    return str(given.get("cache_salt") or "") if isinstance(given, Mapping) else ""


def read_message(message: Message) -> Message:
    require(isinstance(message, Mapping) and "role" in message, "a message must be a dict with a role and a content")
    content = message.get("content")
    if isinstance(content, list) and all(isinstance(part, Mapping) and "text" in part for part in content):
        return {**message, "content": "\n".join(part["text"] for part in content)}
    return message


def read_tool(tool: Mapping[str, Any]) -> Tool:
    function = tool.get("function", tool)
    require("name" in function, "a tool needs a name")
    return Tool(function["name"], function.get("description"), function.get("parameters"), function.get("strict"))
