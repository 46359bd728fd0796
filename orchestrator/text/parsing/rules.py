"""The pieces that a Lark grammar for llguidance is put together from."""

import json
import re
from collections.abc import Container, Iterable, Mapping, Sequence
from typing import Any

from draftwire.chat.patterns import fill, split
from draftwire.errors import require
from draftwire.generation import Tool
from draftwire.json_limits import schema_text
from draftwire.sampling import Frame, FrameSchema, require_frame_size
from draftwire.special_tokens import any_of

ANY_TEXT = "/(?s:.*)/"


class Rules:
    """A method that returns a Lark expression may add the rules and schemas that it refers to."""

    def __init__(self, added_tokens: Mapping[str, int]) -> None:
        """`added_tokens` are by spelling. No text matches one, so the grammar has it by id."""
        self._ids = added_tokens
        self._added = re.compile(f"({any_of(added_tokens).pattern})")
        # A rule or a schema that is asked for again keeps its name.
        self._rules: dict[str, str] = {}
        self._schemas: dict[FrameSchema, str] = {}
        self._declared: dict[str, str] = {}
        self._size = 0

    def frame(self, start: str) -> Frame:
        rules = [name + definition for definition, name in self._rules.items()]
        rules += [f"{name}: {expression}" for name, expression in self._declared.items()]
        return Frame("\n".join([f"start: {start}", *rules]), tuple(self._schemas))

    def declare(self) -> str:
        """The name of a rule that `complete` will define, and that may therefore refer to itself."""
        name = f"value{len(self._declared)}"
        self._declared[name] = ""
        return name

    def complete(self, name: str, expression: str) -> None:
        self._declared[name] = self._counted(expression)

    def in_order(self, members: Mapping[str, str], required: Container[str], separator: str) -> str:
        """`members` are by key. `first` is for when none has been written yet, and so no separator is due."""
        first = rest = '""'
        for key in reversed(list(members)):
            member, optional = self.rule(members[key]), key not in required
            first = self.rule(f"{member} {rest}" + (f" | {first}" if optional else ""))
            rest = self.rule(f"({separator} {member}){'?' if optional else ''} {rest}")
        return first

    def text_up_to(self, closing: str) -> str:
        word = closing.split()[0]
        ending = self._added.split(word)[0]  # as much as is text
        rest = self.literal(closing[closing.index(word) + len(ending) :])
        if not ending:
            return f"{ANY_TEXT} {rest}"
        # An added token ends the text by itself. Without one, the text must end at the first chance.
        text = self.terminal(f"{ANY_TEXT} {quoted(ending)}")
        return f"{self.rule(text, '[lazy]' if ending == word else '')} {rest}"

    def pattern(self, pattern: str, **slots: str) -> str:
        slots |= {"word": "/[A-Za-z0-9_]{1,32}/", "": ""}
        return " ".join(f"{self.literal(literal)} {slots[slot]}" for literal, slot in split(fill(pattern)))

    def literal(self, text: str) -> str:
        """Word by word, since the lexer never gives back what it has read of a longer alternative."""
        pieces: list[str] = []
        for index, piece in enumerate(self._added.split(text)):
            pieces += [f"<[{self._ids[piece]}]>"] if index % 2 else map(quoted, re.findall(r"\s|\S+", piece))
        return " ".join(pieces)

    def rule(self, expression: str, options: str = "") -> str:
        return self._define("rule", f"{options}: {expression}")

    def terminal(self, expression: str) -> str:
        return self._define("TEXT", f": {expression} ")  # the space tells it from a rule with the same expression

    def _define(self, kind: str, definition: str) -> str:
        if definition not in self._rules:
            self._rules[self._counted(definition)] = f"{kind}{len(self._rules)}"
        return self._rules[definition]

    def schema(self, schema: Any, strict: bool | None = False) -> str:
        entry = FrameSchema(schema_text(schema), bool(strict))
        if entry not in self._schemas:
            self._counted(entry.text)
            self._schemas[entry] = f"@schema{len(self._schemas)}"
        return self._schemas[entry]

    def _counted(self, text: str) -> str:
        self._size += len(text)
        require_frame_size(self._size)
        return text


def refuse_keywords(tool: Tool, schemas: Iterable[dict[str, Any]], keywords: Sequence[str], subject: str) -> None:
    for schema in schemas:
        for keyword in keywords:
            require(
                keyword not in schema, f"the tool {tool.name} is strict, and {keyword} cannot be enforced on {subject}"
            )


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def either(expressions: list[str]) -> str:
    return f"({' | '.join(expressions)})"
