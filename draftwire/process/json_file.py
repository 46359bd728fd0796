"""Reading a file of JSON values, as people save one: one after another, in an array, or both."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from draftwire.errors import ConfigError

_OTHER_ROLES = {
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "bot", "model", "ai"), "assistant"),
    **dict.fromkeys(("observation", "function", "function_response", "tool_response", "ipython"), "tool"),
    "tool_call": "function_call",
}
_VALUE_START = re.compile(r"[^\s\ufeff\x1a]")  # joined files keep their byte-order marks


def read_text(path: Path) -> str:
    """With every line ending in a line feed."""
    try:
        data = path.read_bytes()
        return data.decode(json.detect_encoding(data)).replace("\r\n", "\n").replace("\r", "\n")
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        raise ConfigError(f"{path}, line {line}: this is not UTF-8; save the file as UTF-8") from None


def json_items(text: str, path: Path) -> Iterator[tuple[Any, str]]:
    """Each with where it is, for an error. An array of messages is one item."""
    for value, where in _values(text, path):
        if isinstance(value, list) and not any(map(role_of, value[:1])):
            yield from ((item, f"{where}, item {number}") for number, item in enumerate(value, 1))
        else:
            yield value, where


def role_of(turn: Any) -> str:
    """OpenAI's name for it, from a message in OpenAI's form or ShareGPT's. Anything else has none."""
    role = turn.get("role", turn.get("from")) if isinstance(turn, dict) else None
    name = role.strip().lower().replace("-", "_") if isinstance(role, str) else ""
    return _OTHER_ROLES.get(name, name)


def _values(text: str, path: Path) -> Iterator[tuple[Any, str]]:
    decoder, line, start, end = json.JSONDecoder(), 1, 0, 0
    while following := _VALUE_START.search(text, end):
        line += text.count("\n", start, following.start())
        start = following.start()
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            # A line that was cut short shows only on the next.
            begun = f", in the value that starts on line {line}" if error.lineno != line else ""
            raise ConfigError(f"{path}, line {error.lineno}: this is not JSON ({error.msg}){begun}") from None
        except (RecursionError, ValueError):
            raise ConfigError(f"{path}, line {line}: this is nested too deeply, or has too long a number") from None
        yield value, f"{path}, line {line}"
