"""Reading a file of prompts, as people save one."""

import logging
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from draftwire.errors import ConfigError
from draftwire.process.json_file import json_items, read_text, role_of
from draftwire.process.prompt_table import is_table, table_items
from draftwire.process.saved_chat import read_messages, read_tools

log = logging.getLogger(__name__)

_JSON_START = re.compile(r'\s*((\[\s*){1,2}\{|\{\s*")')
_EXPECTED = 'expected an object with "turns", "prompt", "messages", "conversations" or a batch request\'s "body"'
_TEMPLATE_FIELDS = ("chat_template_kwargs", "reasoning_effort")  # these change the prompt too


@dataclass(frozen=True)
class FilePrompt:
    category: str
    text: str  # of a chat, what the user said last
    chat: dict[str, Any] = field(default_factory=dict, hash=False)  # fields for OpenAI's chat API, if it has more
    raw: bool = False  # the file says that it is text to continue

    @property
    def fields(self) -> dict[str, Any]:
        """For OpenAI's chat API."""
        return self.chat or {"messages": [{"role": "user", "content": self.text}]}


def read_prompts(path: Path, count: int | None = None) -> list[FilePrompt]:
    """JSON objects, one to a line or in an array; a table; or else plain lines. docs/cli.md lists the forms."""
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
    if is_table(text, path):
        return (_from_json(item, where) for item, where in table_items(text, path))
    # Not splitlines(), which also breaks at characters that a prompt may hold.
    lines = (line.lstrip("\ufeff").strip() for line in text.split("\n"))
    return (FilePrompt("prompts", line) for line in lines if line)


def _from_json(item: Any, where: str) -> FilePrompt | None:
    item = {"messages": item} if isinstance(item, list) else item
    if not isinstance(item, dict):
        raise ConfigError(f"{where}: {_EXPECTED}")
    category = str(item.get("category") or item.get("task") or "prompts")
    body = item.get("body", item.get("params"))  # of a line in OpenAI's batch, or in Anthropic's
    in_batch = isinstance(body, dict)
    fields = body if isinstance(body, dict) else item
    keys = ["turns", "prompt", "messages", "conversations", "conversation"]
    if in_batch and "responses" in str(item.get("url")):
        keys.append("input")
    key = next((key for key in keys if key in fields), None)
    if not key:
        raise ConfigError(f"{where}: {_EXPECTED}")
    turns = fields[key]
    if key in ("turns", "prompt", "input") and not _are_messages(turns):
        text = turns[0] if isinstance(turns, list) and turns else turns
        if not isinstance(text, str) or not text.strip():
            raise ConfigError(f"{where}: {_EXPECTED}, which holds text")
        if in_batch and key == "prompt":
            return FilePrompt(category, text, raw=True)
        turns = [{"role": "user", "content": text}]
    messages = read_messages(fields | {"messages": turns}, where)
    if key == "conversations":
        messages = _first_turn(messages)
    return _from_messages(category, messages, fields, where)


def _are_messages(turns: Any) -> bool:
    return isinstance(turns, list) and any(map(role_of, turns))


def _first_turn(messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Of a ShareGPT conversation, which as a whole often fills a context."""
    kept = []
    for message in messages:
        if message["role"] in ("system", "user"):
            kept.append({"role": message["role"], "content": message["content"]})
        if message["role"] == "user":
            break
    return kept


def _from_messages(
    category: str, messages: list[dict[str, Any]], fields: dict[str, Any], where: str
) -> FilePrompt | None:
    while messages and messages[-1]["role"] == "assistant":  # a recorded answer, which the model is to write itself
        messages.pop()
    said = [_text_of(message["content"]) for message in messages if message["role"] == "user"]
    if not said or not said[-1].strip():
        return None
    chat = {"messages": messages} | {key: fields[key] for key in _TEMPLATE_FIELDS if fields.get(key)}
    if tools := read_tools(fields, where):
        chat["tools"] = tools
    is_plain = chat == {"messages": [{"role": "user", "content": said[-1]}]}
    return FilePrompt(category, said[-1], {} if is_plain else chat)


def _text_of(content: Any) -> str:
    if isinstance(content, list):
        return "\n".join(str(part["text"]) for part in content if isinstance(part, dict) and "text" in part)
    return content if isinstance(content, str) else ""
