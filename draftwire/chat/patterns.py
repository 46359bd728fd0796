"""The language that forms are written in. One pattern serves to read a call, to write one, and to force one.

A pattern is literal text with slots. In reading, any whitespace may stand before each word of a literal.

    {name}       the tool's name
    {word}       something that the model makes up and nobody needs, such as an id
    {any:TEXT}   reads whatever comes before the next literal, and writes TEXT
    {object}     a JSON object with the name and the arguments
    {json}       the arguments, as a JSON object
    {tags}       the arguments, each in the form's `argument`, which has a {key} and a bare {value}
    {keywords}   the arguments, as in a Python call
    {values}     the arguments, as an object in the form's `notation`
"""

import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

_SLOT = re.compile(r"\{(name|word|object|json|tags|keywords|values|key|value|any:[^}]*)\}")
_FIRST_TAG = re.compile(r"[^\s{>\]]+[>\]]?")


def split(pattern: str) -> list[tuple[str, str]]:
    """Each literal, with the slot that follows it. The last has none."""
    pieces = _SLOT.split(pattern)
    return list(zip(pieces[::2], [*pieces[1::2], ""], strict=True))


def fill(pattern: str, **slots: str) -> str:
    def text(slot: re.Match[str]) -> str:
        name, _, default = slot[1].partition(":")
        return default if name == "any" else slots.get(name, slot[0])

    return _SLOT.sub(text, pattern)


@dataclass(frozen=True)
class Notation:
    """A form's own way to write strings, objects and lists at any depth. Other values are as in JSON."""

    member: str  # of an object, with its {key} and {value}
    quote: str = ""  # around a string, in which nothing is escaped
    braces: tuple[str, str] = ("", "")
    brackets: tuple[str, str] = ("", "")
    comma: str = ""
    item_key: str = ""  # if set, a list's items are written as members with this key
    sorts_keys: bool = False

    @property
    def value_end(self) -> str:
        """The literal that follows a member's value."""
        return split(self.member.partition("{value}")[2])[0][0]

    def ordered(self, keys: Iterable[str]) -> list[str]:
        return sorted(keys, key=str.lower) if self.sorts_keys else list(keys)

    def write(self, value: Any) -> str:
        if isinstance(value, str):
            return self.quote + value + self.quote
        if isinstance(value, Mapping):
            members = (fill(self.member, key=key, value=self.write(value[key])) for key in self.ordered(value))
            return self.braces[0] + self.comma.join(members) + self.braces[1]
        if isinstance(value, list):
            items = [self.write(item) for item in value]
            if self.item_key:
                items = [fill(self.member, key=self.item_key, value=item) for item in items]
            return self.brackets[0] + self.comma.join(items) + self.brackets[1]
        return _json(value)


@dataclass(frozen=True)
class CallForm:
    signs: tuple[str, ...]  # a template has this form if all of these are in it, or in what it writes
    call: str
    open: str = ""  # before the first call of a reply
    between: str | None = ""  # None if the model makes one call at a time
    close: str = ""
    argument: str = ""
    keys: tuple[str, str] = ("name", "arguments")  # of an {object}
    bare: bool = False  # nothing marks it, so it is a call only at the start of the answer
    call_id: str = ""  # what the model expects the ids of earlier calls to be like, from {name} and {index}
    opener: str = ""  # the text that opens a call, where that is not its first tag
    lead: str = ""  # written in front of `open`, but not read with it: a header, or a special token that is skipped
    preface: str = ""  # what an output begins with if it is text and not a call
    verbatim: tuple[str, str] | None = None  # may stand around a bare {value}, which is then a string
    notation: Notation | None = None

    @property
    def trigger(self) -> str:
        """Once the model has written this, it has opened a call."""
        return self.opener or _FIRST_TAG.findall(self.open + self.call)[0]

    @property
    def patterns(self) -> tuple[str, ...]:
        marks = (self.notation.member, self.notation.quote) if self.notation else self.verbatim or ()
        return self.open, self.call, self.between or "", self.close, self.argument, *marks

    def write(self, calls: list[tuple[str, Any]]) -> str:
        """From names and arguments."""
        written = (self._write_one(name, arguments, index) for index, (name, arguments) in enumerate(calls))
        between = "\n" if self.between is None else self.between
        return self.lead + self.open + between.join(written) + self.close

    def _write_one(self, name: str, arguments: Any, index: int) -> str:
        pairs = arguments.items() if isinstance(arguments, Mapping) else ()
        tags = (
            fill(self.argument, key=key, value=value if isinstance(value, str) else _json(value), word="0")
            for key, value in pairs
        )
        return fill(
            self.call,
            name=name,
            word=str(index),
            object=_json(dict(zip(self.keys, (name, arguments), strict=True))),
            json=_json(arguments),
            tags="".join(tags),
            keywords=", ".join(f"{key}={value!r}" for key, value in pairs),
            values=self.notation.write(arguments) if self.notation else "",
        )


@dataclass(frozen=True)
class ReasoningForm:
    signs: tuple[str, ...]
    open: str
    close: str
    # A model with channels may think at any point, and writes a header in front of whatever else it says.
    resume: str = ""  # after each thought
    answer: str = ""  # in front of the answer
    headers: tuple[str, ...] = ()  # all that are left out of the content

    @property
    def patterns(self) -> tuple[str, ...]:
        return self.open, self.close, *self.headers


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
