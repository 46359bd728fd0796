"""Reading a file of conversations, in OpenAI's form or ShareGPT's."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from draftwire.call_arguments import with_parsed_arguments
from draftwire.errors import ConfigError
from draftwire.process.json_file import json_items, read_text, role_of

Message = dict[str, Any]

_EXPECTED = 'expected "messages": [{"role": ..., "content": ...}] or "conversations": [{"from": ..., "value": ...}]'


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]  # as a chat template takes them
    tools: list[Any] | None
    where: str


def read_conversations(path: Path) -> list[Conversation]:
    """JSON values, one after another or in an array. Those with no message are left out."""
    conversations = [_conversation(item, where) for item, where in json_items(read_text(path), path)]
    return [each for each in conversations if each.messages]


def _conversation(value: Any, where: str) -> Conversation:
    fields = value if isinstance(value, dict) else {"messages": value}
    turns = next((fields[key] for key in ("messages", "conversations", "conversation") if key in fields), None)
    if not isinstance(turns, list) or not all(map(role_of, turns)):
        raise ConfigError(f"{where}: {_EXPECTED}")
    tools = fields.get("tools")
    return Conversation([_message(turn, where) for turn in turns], tools if isinstance(tools, list) else None, where)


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
    return with_parsed_arguments(others) | {"role": role_of(turn), "content": content or ""}
