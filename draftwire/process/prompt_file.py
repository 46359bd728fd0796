"""Reading a file of prompts, as people save one."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from draftwire.errors import ConfigError


@dataclass(frozen=True)
class FilePrompt:
    category: str
    text: str


def read_prompts(path: Path, count: int | None = None) -> list[FilePrompt]:
    """JSON objects with `turns` or `prompt`, one to a line or in an array; or else plain lines."""
    text = _read_text(path).strip("\x1a")
    # Not splitlines(), which also breaks at characters that JSON allows inside a string.
    numbered = enumerate(re.split("\r\n|\r|\n", text), 1)
    lines = [(number, stripped) for number, line in numbered if (stripped := line.lstrip("\ufeff").strip())]
    if not lines:
        raise ConfigError(f"{path} has no prompts")
    if re.match(r"\s*\[\s*\{", text):
        items = enumerate(_parse(text, path, 1), 1)
        prompts = [_from_json(item, f"{path}, item {number}") for number, item in items]
    elif path.suffix.lower() in (".jsonl", ".json", ".ndjson") or re.match(r'\{\s*"', lines[0][1]):
        prompts = [_from_json(_parse(line, path, number), f"{path}, line {number}") for number, line in lines]
    else:
        prompts = [FilePrompt("prompts", line) for _, line in lines]
    count = min(count or len(prompts), len(prompts))
    return [prompts[index * len(prompts) // count] for index in range(count)]


def _read_text(path: Path) -> str:
    try:
        data = path.read_bytes()
        return data.decode(json.detect_encoding(data))
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        raise ConfigError(f"{path}, line {line}: this is not UTF-8; save the file as UTF-8") from None


def _parse(text: str, path: Path, first_line: int) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise ConfigError(f"{path}, line {first_line + error.lineno - 1}: this is not JSON ({error.msg})") from None


def _from_json(item: Any, where: str) -> FilePrompt:
    text = item.get("turns", item.get("prompt")) if isinstance(item, dict) else None
    if isinstance(text, list) and text:
        text = text[0]
    if not isinstance(text, str) or not text.strip():
        raise ConfigError(f'{where}: expected an object with "turns": ["..."] or "prompt": "..."')
    return FilePrompt(str(item.get("category") or "prompts"), text)
