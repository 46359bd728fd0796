"""Reading a file of conversations, in OpenAI's form or ShareGPT's."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from draftwire.errors import ConfigError
from draftwire.process.prompt_file import read_text

Message = dict[str, Any]

_ROLES = {"human": "user", "gpt": "assistant", "chatgpt": "assistant", "bot": "assistant", "model": "assistant"}
_BETWEEN_VALUES = re.compile("[ \t\r\n\ufeff\x1a]*")  # joined files keep their byte-order marks
_EXPECTED = 'expected "messages": [{"role": ..., "content": ...}] or "conversations": [{"from": ..., "value": ...}]'


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]  # as a chat template takes them
    tools: list[Any] | None
    where: str


def read_conversations(path: Path) -> list[Conversation]:
    """JSON values, one after another or in an array. Those with no message are left out."""
    conversations = []
    for where, value in _values(path):
        if isinstance(value, list) and not any(map(_role, value[:1])):
            conversations += [_conversation(item, f"{where}, item {n}") for n, item in enumerate(value, 1)]
        else:
            conversations.append(_conversation(value, where))
    return [each for each in conversations if each.messages]


def _values(path: Path) -> Iterator[tuple[str, Any]]:
    text, decoder = read_text(path).replace("\r\n", "\n").replace("\r", "\n"), json.JSONDecoder()
    start, line = _skip(text, 0), 1
    counted = 0
    while start < len(text):
        line, counted = line + text.count("\n", counted, start), start
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            raise ConfigError(f"{path}, line {error.lineno}: this is not JSON ({error.msg})") from None
        except (RecursionError, ValueError):
            raise ConfigError(f"{path}, line {line}: this is nested too deeply, or has too long a number") from None
        yield f"{path}, line {line}", value
        start = _skip(text, end)


def _skip(text: str, start: int) -> int:
    match = _BETWEEN_VALUES.match(text, start)
    return match.end() if match else start


def _conversation(value: Any, where: str) -> Conversation:
    fields = value if isinstance(value, dict) else {"messages": value}
    turns = next((fields[key] for key in ("messages", "conversations", "conversation") if key in fields), None)
    if not isinstance(turns, list) or not all(map(_role, turns)):
        raise ConfigError(f"{where}: {_EXPECTED}")
    tools = fields.get("tools")
    return Conversation([_message(turn, where) for turn in turns], tools if isinstance(tools, list) else None, where)


def _role(turn: Any) -> str:
    role = turn.get("role", turn.get("from")) if isinstance(turn, dict) else None
    name = role.strip().lower() if isinstance(role, str) else ""
    return _ROLES.get(name, name)


def _message(turn: Message, where: str) -> Message:
    if not turn.keys() & {"content", "value", "tool_calls"}:
        raise ConfigError(f"{where}: {_EXPECTED}")
    content = turn.get("content", turn.get("value"))
    if isinstance(content, list):  # of parts, of which a head learns nothing from images
        parts = (part.get("text") if isinstance(part, dict) else part for part in content)
        content = "\n".join(part for part in parts if isinstance(part, str))
    if not isinstance(content, str | None):
        raise ConfigError(f"{where}: a message's content must be text, or a list of parts")
    others = {key: value for key, value in turn.items() if key not in ("from", "value") and value is not None}
    if isinstance(others.get("tool_calls"), list):
        others["tool_calls"] = list(map(_with_parsed_arguments, others["tool_calls"]))
    return others | {"role": _role(turn), "content": content or ""}


def _with_parsed_arguments(call: Any) -> Any:
    """Logs have a call's arguments as JSON text, and templates want an object."""
    with suppress(TypeError, LookupError, ValueError, RecursionError):
        return {**call, "function": {**call["function"], "arguments": json.loads(call["function"]["arguments"])}}
    return call
