"""Tools, calls and results as text, in Hermes's form, for a chat template that has no place for them."""

import json
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from draftwire.chat_turns import Message
from draftwire.errors import ConfigError

_TOOL = {"name": "probe", "description": "probe_tool", "parameters": {"type": "object", "properties": {}}}
PROBE_TOOLS = [{"type": "function", "function": _TOOL}]
_CALL = {"id": "probe1234", "type": "function", "function": {"name": "probe", "arguments": {"key": "probe_call"}}}
_CHAT: list[Message] = [
    {"role": "user", "content": "Hello"},
    {"role": "assistant", "content": "", "tool_calls": [_CALL]},
    {"role": "tool", "tool_call_id": "probe1234", "name": "probe", "content": "probe_result"},
]


class ToolText:
    def __init__(self, render: Callable[[list[Message], list[Any]], str]) -> None:
        """`render` applies the template to messages and tools."""
        self._shown = ""
        for count in (1, 2, 3):
            with suppress(ConfigError):
                self._shown += render(_CHAT[:count], PROBE_TOOLS)

    def written_out(self, messages: list[Message], tools: list[Any] | None) -> list[Message]:
        turns = list(map(self._turn, messages))
        if not tools or "probe_tool" in self._shown:
            return turns
        listed = "\n".join(_json(tool.get("function", tool)) for tool in tools)
        return [{"role": "system", "content": f"You can call these tools:\n{listed}"}, *turns]

    def _turn(self, message: Message) -> Message:
        if message["role"] == "tool" and "probe_result" not in self._shown:
            return {"role": "user", "content": f"<tool_response>\n{message['content']}\n</tool_response>"}
        if message.get("tool_calls") and "probe_call" not in self._shown:
            calls = [f"<tool_call>\n{_json(call['function'])}\n</tool_call>" for call in message["tool_calls"]]
            return {"role": message["role"], "content": "\n".join([message["content"], *calls]).lstrip("\n")}
        return message


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
