"""Reading a file of conversations, in OpenAI's form, Anthropic's or ShareGPT's."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from draftwire.chat.call_arguments import with_parsed_arguments
from draftwire.errors import ConfigError
from draftwire.process.json_file import json_items, read_text
from draftwire.process.saved_chat import read_messages, read_tools

Message = dict[str, Any]

_MEDIA = ("image", "audio", "video")  # parts from which a head learns nothing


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
    messages = [for_template(message, where) for message in read_messages(fields, where)]
    return Conversation(messages, read_tools(fields, where), where)


def for_template(message: Message, where: str) -> Message:
    content = message["content"]
    if isinstance(content, list):
        content = "\n".join(_texts(content, where))
    if not isinstance(content, str):
        raise ConfigError(f"{where}: a message's content must be text, or a list of parts")
    return with_parsed_arguments(message) | {"content": content}


def _texts(parts: list[Any], where: str) -> Iterator[str]:
    for part in parts:
        fields = part if isinstance(part, dict) else {"text": part}
        kind = str(fields.get("type"))
        if isinstance(fields.get("text"), str):
            yield fields["text"]
        elif not any(medium in kind for medium in _MEDIA):
            raise ConfigError(f"{where}: a message has a part of the type {kind!r:.40}, which train does not read")
