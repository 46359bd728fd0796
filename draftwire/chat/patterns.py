"""The language that forms are written in. One pattern serves to read a call, to write one, and to force one.

A pattern is literal text with slots. In reading, any whitespace may stand before each word of a literal.

    {name}       the tool's name
    {word}       something that the model makes up and nobody needs, such as an id
    {any:TEXT}   reads whatever comes before the next literal, and writes TEXT
    {object}     a JSON object with the name and the arguments
    {json}       the arguments, as a JSON object
    {tags}       the arguments, each in the form's `argument`, which has a {key} and a bare {value}
    {keywords}   the arguments, as in a Python call
"""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

_SLOT = re.compile(r"\{(name|word|object|json|tags|keywords|key|value|any:[^}]*)\}")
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

    @property
    def trigger(self) -> str:
        """Once the model has written this, it has opened a call."""
        return self.opener or _FIRST_TAG.findall(self.open + self.call)[0]

    @property
    def patterns(self) -> tuple[str, ...]:
        return self.open, self.call, self.close, self.argument

    def write(self, calls: list[tuple[str, Any]]) -> str:
        """From names and arguments."""
        written = (self._write_one(name, arguments, index) for index, (name, arguments) in enumerate(calls))
        return self.open + ("\n" if self.between is None else self.between).join(written) + self.close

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
