"""From OpenAI's chat messages and tools to what chat templates expect."""

import json
from contextlib import suppress
from typing import Any

from draftwire.errors import require
from draftwire.generation import Chat, Request
from orchestrator.api.openai.schemas import ChatBody, Function, Tool
from orchestrator.api.openai.tool_calls import call_schema

_ROLES = ("system", "developer", "user", "assistant", "tool")


def callable_functions(body: ChatBody) -> list[Function]:
    functions = [tool.function for tool in body.tools]
    if isinstance(body.tool_choice, Tool):
        name = body.tool_choice.function.name
        functions = [function for function in functions if function.name == name]
        require(functions, f"tool_choice names {name}, which is not among the tools")
    require(functions or body.tool_choice != "required", "tool_choice is required, but there are no tools")
    return [] if body.tool_choice == "none" else functions


def chat_request(body: ChatBody, template_shows_tools: bool) -> Request:
    require(body.logprobs or not body.top_logprobs, "top_logprobs needs logprobs to be true")
    functions, schema = callable_functions(body), None
    kwargs = {"add_generation_prompt": body.add_generation_prompt, **body.chat_template_kwargs}
    if body.tools:
        kwargs["tools"] = [tool.model_dump(exclude_none=True) for tool in body.tools]
    # A forced call is held to its schema, so it works even when the model is told nothing of the tools.
    require(
        template_shows_tools or not functions or body.tool_choice != "auto",
        "the model's chat template does not show it the tools: name one in tool_choice, or see --chat-template",
    )
    if body.tool_choice not in ("none", "auto"):
        require(
            not body.response_format or body.response_format.type == "text",
            "response_format cannot be used with a forced tool call",
        )
        schema = call_schema(functions, several=body.tool_choice == "required" and body.parallel_tool_calls)
    messages = [_for_template(message, f"messages.{index}") for index, message in enumerate(body.messages)]
    max_tokens = body.max_tokens if body.max_completion_tokens is None else body.max_completion_tokens
    return body.request(Chat(messages, kwargs), max_tokens, (body.top_logprobs or 0) if body.logprobs else None, schema)


def _for_template(message: dict[str, Any], where: str) -> dict[str, Any]:
    role = message.get("role")
    require(role in _ROLES, f"{where}.role must be one of {', '.join(_ROLES)}")
    result = {key: value for key, value in message.items() if value is not None and value != []}
    require("content" in result or role == "assistant", f"{where}.content is missing")
    result |= {"role": "system" if role == "developer" else role, "content": _text(result.get("content", ""), where)}
    if "tool_calls" in result:
        require(isinstance(result["tool_calls"], list), f"{where}.tool_calls must be a list")
        result["tool_calls"] = [_call_for_template(call, where) for call in result["tool_calls"]]
    return result


def _text(content: Any, where: str) -> str:
    if isinstance(content, str):
        return content
    require(isinstance(content, list), f"{where}.content must be text or a list of parts")
    for part in content:
        kind = part.get("type") if isinstance(part, dict) else None
        require(kind == "text", f"{where}.content: a part of type {kind} is not supported")
        require(isinstance(part.get("text"), str), f"{where}.content: a text part needs its text")
    return "\n".join(part["text"] for part in content)


def _call_for_template(call: Any, where: str) -> dict[str, Any]:
    """OpenAI sends a call's arguments as JSON text, and templates want them as an object."""
    require(
        isinstance(call, dict) and isinstance(call.get("function"), dict), f"{where}.tool_calls: each needs a function"
    )
    arguments = call["function"].get("arguments") or {}
    with suppress(ValueError, TypeError, RecursionError):
        arguments = json.loads(arguments)  # type: ignore[arg-type]
    return {**call, "function": {**call["function"], "arguments": arguments}}
