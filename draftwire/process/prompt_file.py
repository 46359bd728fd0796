"""Reading a file of prompts, as people save one."""

import logging
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from draftwire.errors import ConfigError
from draftwire.process.json_file import json_items, read_text, role_of

log = logging.getLogger(__name__)

_JSON_START = re.compile(r'\s*((\[\s*){1,2}\{|\{\s*")')
_EXPECTED = 'expected an object with "turns", "prompt", "messages", "conversations" or a batch request\'s "body"'


@dataclass(frozen=True)
class FilePrompt:
    category: str
    text: str  # of a chat, what the user said last
    chat: dict[str, Any] = field(default_factory=dict, hash=False)  # OpenAI's `messages` and `tools`, if it has more
    raw: bool = False  # the file says that it is text to continue


def read_prompts(path: Path, count: int | None = None) -> list[FilePrompt]:
    """JSON objects, one to a line or in an array; or else plain lines. docs/cli.md lists the objects' forms."""
    found = list(_read(path))
    prompts = [prompt for prompt in found if prompt]
    if not prompts:
        raise ConfigError(f"{path} has no prompts")
    if len(prompts) < len(found):
        log.warning("%s: %d conversations have no words of a user's, and are left out", path, len(found) - len(prompts))
    count = min(count or len(prompts), len(prompts))
    return [prompts[index * len(prompts) // count] for index in range(count)]


def _read(path: Path) -> Iterator[FilePrompt | None]:
    text = read_text(path).strip("\x1a")
    if path.suffix.lower() in (".jsonl", ".json", ".ndjson") or _JSON_START.match(text):
        return (_from_json(item, where) for item, where in json_items(text, path))
    # Not splitlines(), which also breaks at characters that a prompt may hold.
    lines = (line.lstrip("\ufeff").strip() for line in text.split("\n"))
    return (FilePrompt("prompts", line) for line in lines if line)


def _is_message(item: Any) -> bool:
    return isinstance(item, dict) and "role" in item


def _from_json(item: Any, where: str) -> FilePrompt | None:
    item = {"messages": item} if isinstance(item, list) else item
    if not isinstance(item, dict):
        raise ConfigError(f"{where}: {_EXPECTED}")
    category = str(item.get("category") or item.get("task") or "prompts")
    in_batch = isinstance(item.get("body"), dict)
    fields = item["body"] if in_batch else item
    if "turns" in fields or "prompt" in fields:
        text = fields.get("turns", fields.get("prompt"))
        if isinstance(text, list) and text and _is_message(text[0]):
            return _from_messages(category, text, fields, where)
        text = text[0] if isinstance(text, list) and text else text
        if not isinstance(text, str) or not text.strip():
            raise ConfigError(f"{where}: {_EXPECTED}, which holds text")
        return FilePrompt(category, text, raw=in_batch)
    if "conversations" in fields:
        return _from_messages(category, _first_turn(fields["conversations"]), fields, where)
    if in_batch and isinstance(fields.get("input"), str) and "responses" in str(item.get("url")):
        return FilePrompt(category, fields["input"])
    return _from_messages(category, fields.get("messages"), fields, where)


def _first_turn(turns: Any) -> Any:
    """Of a ShareGPT conversation, which as a whole often fills a context."""
    if not isinstance(turns, list) or not all(isinstance(turn, dict) for turn in turns):
        return None
    messages = []
    for turn in turns:
        role = role_of(turn)
        if role in ("system", "user"):
            messages.append({"role": role, "content": turn.get("value", turn.get("content"))})
        if role == "user":
            break
    return messages


def _from_messages(category: str, messages: Any, fields: dict[str, Any], where: str) -> FilePrompt | None:
    if not isinstance(messages, list) or not all(map(_is_message, messages)):
        raise ConfigError(f"{where}: {_EXPECTED}")
    while messages and messages[-1]["role"] == "assistant":  # a recorded answer, which the model is to write itself
        messages.pop()
    said = [_text_of(message.get("content")) for message in messages if message["role"] == "user"]
    if not said or not said[-1].strip():
        return None
    chat = {"messages": messages} | ({"tools": fields["tools"]} if isinstance(fields.get("tools"), list) else {})
    is_plain = chat == {"messages": [{"role": "user", "content": said[-1]}]}
    return FilePrompt(category, said[-1], {} if is_plain else chat)


def _text_of(content: Any) -> str:
    if isinstance(content, list):
        return "\n".join(str(part["text"]) for part in content if isinstance(part, dict) and "text" in part)
    return content if isinstance(content, str) else ""
