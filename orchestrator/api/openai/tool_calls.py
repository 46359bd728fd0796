"""Finding tool calls in a model's text.

Hermes:   <tool_call>{"name": "f", "arguments": {...}}</tool_call>, anywhere in the text
Llama 3:  {"name": "f", "parameters": {...}}, at its start; several are joined by ";" or are in an array
"""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from orchestrator.api.openai.schemas import Function
from orchestrator.text.stops import partial_start

_OPEN, _CLOSE = "<tool_call>", "</tool_call>"
_PYTHON_TAG = "<|python_tag|>"
_BARE_STARTS = ('{"name":', '{"type":"function"', '[{"name":')  # without their spaces
_SEPARATORS = re.compile(r"[\s;,]*")


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: str  # JSON


def call_schema(functions: Sequence[Function], several: bool) -> dict[str, Any]:
    """A JSON schema that leaves the model nothing to say but calls."""
    options = [
        {
            "type": "object",
            "properties": {"name": {"const": function.name}, "arguments": {"$ref": f"#/$defs/{index}"}},
            "required": ["name", "arguments"],
            "additionalProperties": False,
        }
        for index, function in enumerate(functions)
    ]
    nothing = {"type": "object", "additionalProperties": False}
    definitions = {
        str(index): _moved({"type": "object", **(function.parameters or nothing)}, f"#/$defs/{index}")
        for index, function in enumerate(functions)
    }
    one = {"anyOf": options}
    return {"$defs": definitions, **({"type": "array", "minItems": 1, "items": one} if several else one)}


def _moved(schema: dict[str, Any], root: str) -> Any:
    """The schema with its references to itself adjusted to its new place."""
    return json.loads(json.dumps(schema).replace('"$ref": "#', f'"$ref": "{root}'))


class ToolCallReader:
    """Splits a stream of text into content and whole calls. What only looked like a call is content."""

    def __init__(self, names: Sequence[str], most: float) -> None:
        self.count = 0
        self._names = names
        self._most = most
        self._held = ""
        self._at_start = True

    def push(self, text: str, last: bool) -> tuple[str, list[ToolCall]]:
        self._held += text
        content, calls = self._split(last)
        calls = [call for index, call in enumerate(calls, self.count) if index < self._most]
        self.count += len(calls)
        return "" if self.count and content.isspace() else content, calls

    def _split(self, last: bool) -> tuple[str, list[ToolCall]]:
        if self._at_start:
            bare = self._held.lstrip().removeprefix(_PYTHON_TAG)
            beginning = "".join(bare[:100].split())
            if any(start[: len(beginning)] == beginning[: len(start)] for start in (*_BARE_STARTS, _PYTHON_TAG)):
                if not last:
                    return "", []
                if calls := self._parse(bare):
                    return "", calls
            self._at_start = False
        content, calls = "", []
        while (start := self._held.find(_OPEN)) >= 0:
            content += self._held[:start]
            self._held = self._held[start:]
            body, closed, rest = self._held[len(_OPEN) :].partition(_CLOSE)
            if not closed and not last:
                return content, calls
            found = self._parse(body)
            content += "" if found else _OPEN + body + closed
            calls += found
            self._held = rest
        safe = len(self._held) if last else partial_start(self._held, _OPEN)
        content, self._held = content + self._held[:safe], self._held[safe:]
        return content, calls

    def _parse(self, text: str) -> list[ToolCall]:
        """The calls that the text consists of, or none if it holds anything else."""
        items: list[Any] = []
        try:
            while text := _SEPARATORS.sub("", text, count=1):
                value, end = json.JSONDecoder().raw_decode(text)
                items += value if isinstance(value, list) else [value]
                text = text[end:]
        except (ValueError, RecursionError):
            return []
        if not all(isinstance(item, dict) and item.get("name") in self._names for item in items):
            return []
        return [ToolCall(item["name"], _as_json(item.get("arguments", item.get("parameters", {})))) for item in items]


def _as_json(arguments: Any) -> str:
    return arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
