"""From OpenAI's chat messages and tools to a request."""

from typing import Any

from draftwire import generation
from draftwire.errors import require
from draftwire.generation import Chat, Request, ToolChoice
from orchestrator.api.bodies import Json, text_field, type_of
from orchestrator.api.chats import content_of_parts
from orchestrator.api.openai.schemas import ChatBody, Tool, ToolSubset

_ROLES = ("system", "developer", "user", "assistant", "tool")


def chat_request(body: ChatBody) -> Request:
    require(body.logprobs or not body.top_logprobs, "top_logprobs needs logprobs to be true")
    max_tokens = body.max_tokens if body.max_completion_tokens is None else body.max_completion_tokens
    return body.request(_chat(body), max_tokens, (body.top_logprobs or 0) if body.logprobs else None)


def _chat(body: ChatBody) -> Chat:
    choice, allowed = _tool_choice(body)
    return Chat(
        [_for_template(message, f"messages.{index}") for index, message in enumerate(body.messages)],
        body.variables(
            body.reasoning_effort, verbosity=body.verbosity, add_generation_prompt=body.add_generation_prompt
        ),
        [generation.Tool(**vars(tool.function)) for tool in body.tools],
        choice,
        [tool.function.name for tool in allowed],
        body.parallel_tool_calls and not isinstance(body.tool_choice, Tool),
        body.continue_final_message,
    )


def _tool_choice(body: ChatBody) -> tuple[ToolChoice, list[Tool]]:
    if isinstance(body.tool_choice, ToolSubset):
        return body.tool_choice.allowed_tools.mode, body.tool_choice.allowed_tools.tools
    return ("required", [body.tool_choice]) if isinstance(body.tool_choice, Tool) else (body.tool_choice, [])


def _for_template(message: Json, where: str) -> Json:
    role = message.get("role")
    require(role in _ROLES, f"{where}.role must be one of {', '.join(_ROLES)}")
    result = {key: value for key, value in message.items() if value is not None and value != []}
    require("content" in result or role == "assistant", f"{where}.content is missing")
    for name in ("function_call", "audio"):  # no template reads them
        require(name not in result, f"{where}.{name} is not supported")
    content = result.get("content") or result.get("refusal", "") if role == "assistant" else result["content"]
    if isinstance(content, list) and (thoughts := [part for part in content if type_of(part) == "thinking"]):
        result["reasoning"] = "\n".join(text_field(part, "thinking", where) for part in thoughts)
        content = [part for part in content if type_of(part) != "thinking"]
    _require_calls(result.get("tool_calls", []), where)
    return result | {
        "role": "system" if role == "developer" else role,
        "content": content_of_parts(content, f"{where}.content"),
    }


def _require_calls(calls: Any, where: str) -> None:
    require(isinstance(calls, list), f"{where}.tool_calls must be a list")
    require(
        all(isinstance(call, dict) and isinstance(call.get("function"), dict) for call in calls),
        f"{where}.tool_calls: each needs a function",
    )
