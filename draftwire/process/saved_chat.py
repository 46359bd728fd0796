"""A chat from a file, in OpenAI's, Anthropic's or ShareGPT's form, as the messages and tools of OpenAI's chat API."""

import json
from typing import Any

from draftwire.errors import ConfigError
from draftwire.process.json_file import role_of

Json = dict[str, Any]

_TURNS_KEYS = ("messages", "conversations", "conversation")
_SYSTEM_KEYS = ("system", "system_prompt", "instructions")
_ROLES = ("system", "developer", "user", "assistant", "tool")
_THOUGHT_KEYS = {"role", "content", "reasoning_content"}  # of a thought that its answer is yet to join
_EXPECTED = 'expected "messages": [{"role": ..., "content": ...}] or "conversations": [{"from": ..., "value": ...}]'


def read_messages(fields: Json, where: str) -> list[Json]:
    """A system prompt that stands beside the turns becomes the first message."""
    turns = next((fields[key] for key in _TURNS_KEYS if fields.get(key) is not None), None)
    if not isinstance(turns, list) or not all(isinstance(turn, dict) for turn in turns):
        raise ConfigError(f"{where}: {_EXPECTED}")
    messages: list[Json] = []
    for turn in turns:
        try:
            _add_turn(messages, turn, where)
        except (LookupError, TypeError, ValueError, RecursionError):
            raise ConfigError(f"{where}: a tool call, a tool's result or a thought is not well formed") from None
    for key in _SYSTEM_KEYS:
        system = {"role": "system", "content": fields.get(key)}
        if fields.get(key) and system not in messages[:1]:
            messages.insert(0, system)
    return messages


def read_tools(fields: Json, where: str) -> list[Json] | None:
    tools = fields.get("tools", fields.get("functions"))
    if isinstance(tools, str):  # as ShareGPT's are
        try:
            tools = json.loads(tools or "null")
        except (ValueError, RecursionError):
            raise ConfigError(f"{where}: its tools are not JSON") from None
    if tools is None:
        return None
    if not isinstance(tools, list) or not all(isinstance(tool, dict) for tool in tools):
        raise ConfigError(f"{where}: its tools must be a list of objects")
    return list(map(_tool, tools))


def _tool(tool: Json) -> Json:
    if "function" in tool or "name" not in tool:
        return tool
    function = {key: tool[key] for key in ("name", "description", "parameters") if key in tool}
    if "input_schema" in tool:
        function["parameters"] = tool["input_schema"]
    return {"type": "function", "function": function}


def _add_turn(messages: list[Json], turn: Json, where: str) -> None:
    # In the Responses API, a call, its result and a thought are items that have a type and no role.
    kind = role_of(turn) or turn.get("type")
    content = turn.get("content", turn.get("value"))
    if kind == "function_call":
        calls = turn if content is None else json.loads(content)
        if not messages or messages[-1]["role"] != "assistant":
            messages.append({"role": "assistant", "content": ""})
        messages[-1].setdefault("tool_calls", []).extend(map(_call, calls if isinstance(calls, list) else [calls]))
    elif kind == "function_call_output":
        messages.append({"role": "tool", "tool_call_id": turn["call_id"], "content": turn["output"]})
    elif kind == "reasoning":
        thought = "\n".join(part["text"] for part in turn.get("content") or turn["summary"])
        messages.append({"role": "assistant", "content": "", "reasoning_content": thought})
    elif not kind or not turn.keys() & {"content", "value", "tool_calls", "function_call"}:
        raise ConfigError(f"{where}: {_EXPECTED}")
    elif kind not in _ROLES:
        raise ConfigError(f"{where}: the role {kind!r:.40} is not one of {', '.join(_ROLES)}, human or gpt")
    else:
        message = {key: value for key, value in turn.items() if key not in ("from", "value") and value is not None}
        message |= {"role": kind, "content": "" if content is None else content}
        if not all(isinstance(call["function"], dict) for call in message.get("tool_calls", ())):
            raise TypeError
        if "function_call" in message:
            message["tool_calls"] = [_call(message.pop("function_call"))]
        if kind == "assistant" and messages and messages[-1].keys() == _THOUGHT_KEYS and not messages[-1]["content"]:
            message = messages.pop() | message
        messages += _without_blocks(message) if isinstance(content, list) else [message]


def _without_blocks(message: Json) -> list[Json]:
    """Anthropic has calls, results and thoughts among a message's parts. Each result becomes a message before it."""
    results, parts = [], []
    for part in message["content"]:
        kind = part.get("type") if isinstance(part, dict) else None
        if kind == "tool_use":
            message.setdefault("tool_calls", []).append(_call(part))
        elif kind == "tool_result":
            results.append({"role": "tool", "tool_call_id": part["tool_use_id"], "content": part.get("content", "")})
        elif kind == "thinking":
            message["reasoning_content"] = message.get("reasoning_content", "") + part["thinking"]
        elif kind in ("input_text", "output_text"):
            parts.append({"type": "text", "text": part["text"]})
        elif kind != "redacted_thinking":  # which only the model that wrote it can read
            parts.append(part)
    if results and not parts:
        return results
    return [*results, message | {"content": parts or ""}]


def _call(call: Json) -> Json:
    arguments = call.get("arguments", call.get("input", {}))
    if not isinstance(arguments, str):
        arguments = json.dumps(arguments, ensure_ascii=False)
    result = {"type": "function", "function": {"name": call["name"], "arguments": arguments}}
    if call_id := call.get("call_id", call.get("id")):
        result["id"] = call_id
    return result
