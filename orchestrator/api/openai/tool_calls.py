"""Whole tool calls from plain text, in the Hermes and Llama 3 forms. The server itself uses `text.output`."""

from collections.abc import Sequence
from dataclasses import dataclass

from draftwire.generation import Part, Tool, calls_of, text_of
from orchestrator.text.parsing.forms import CALL_FORMS
from orchestrator.text.parsing.markers import Markers
from orchestrator.text.parsing.parser import Parser, Syntax


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: str  # JSON


class ToolCallReader:
    """Splits a stream of text into content and calls. A call is given once something else follows it."""

    def __init__(self, names: Sequence[str], most: float) -> None:
        self.count = 0
        self._parser = Parser(
            Syntax(forms=CALL_FORMS["hermes"], tools=list(map(Tool, names)), most_calls=most), Markers()
        )
        self._held: list[Part] = []

    def push(self, text: str, last: bool) -> tuple[str, list[ToolCall]]:
        parts = self._parser.push(text, last)
        whole: list[Part] = []
        for part in parts:
            if part.kind != "arguments":
                whole += self._held
                self._held = []
            self._held.append(part)
        calls = [ToolCall(call.name, call.arguments) for call in calls_of(whole + self._held if last else whole)]
        self.count += len(calls)
        return text_of(parts, "content"), calls
