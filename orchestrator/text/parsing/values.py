"""Turning an argument into JSON as it is written, whether the model writes JSON, Python or bare text."""

import json
import re
from collections.abc import Callable, Set

from orchestrator.text.parsing.source import MismatchError, Reading, Source

Emit = Callable[[str], object]

_QUOTES = ('"', "'")
_OPENERS = {"{": "{", "[": "[", "(": "["}
_CLOSERS = {"}": "}", "]": "]", ")": "]"}
_CONSTANTS = {"true": "true", "True": "true", "false": "false", "False": "false", "null": "null", "None": "null"}
_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][-+]?[0-9]+)?")
_LONGEST_NULL = 4
_HEX_DIGITS = {"x": 2, "u": 4, "U": 8}


def escaped(text: str) -> str:
    """As inside a JSON string."""
    return json.dumps(text, ensure_ascii=False)[1:-1]


def read_value(source: Source, emit: Emit) -> Reading[None]:
    """A JSON or Python value, as it stands. It keeps count of the depth, since recursion would have a limit."""
    depth = 0
    while True:
        yield from source.skip_space()
        character = yield from source.peek()
        if character in _QUOTES:
            yield from _read_string(source, emit)
        elif character in _OPENERS:
            emit(_OPENERS[(yield from source.take())])
            depth += 1
        elif depth and character in _CLOSERS:
            emit(_CLOSERS[(yield from source.take())])
            depth -= 1
        elif depth and character in (",", ":"):
            yield from source.take()
            yield from source.skip_space()
            if (yield from source.peek()) not in _CLOSERS:  # Python allows a last comma
                emit(f"{character} ")
        else:
            emit(typed((yield from _read_word(source)), set()))
        if not depth:
            return


def read_text(source: Source) -> Reading[str]:
    """A whole quoted string."""
    yield from source.skip_space()
    if (yield from source.peek()) not in _QUOTES:
        raise MismatchError
    pieces: list[str] = []
    yield from _read_string(source, pieces.append)
    # An escape may stand for half a character, which no reply could carry.
    return str(json.loads("".join(pieces))).encode(errors="replace").decode()


def read_typed(source: Source, types: Set[str], emit: Emit) -> Reading[None]:
    """The same as `read_value`, but mends a string where the schema wants something else, and the reverse."""
    yield from source.skip_space()
    character = yield from source.peek()
    if character in _QUOTES and types and "string" not in types:
        emit(typed((yield from read_text(source)), types))
    elif character in _QUOTES or character in _OPENERS:
        yield from read_value(source, emit)
    else:
        word = yield from _read_word(source)
        emit("null" if _CONSTANTS.get(word) == "null" else typed(word, types))


def read_bare(source: Source, types: Set[str], closes: Callable[[], Reading[bool]], emit: Emit) -> Reading[None]:
    """Text without escapes, until `closes` finds its end. A string is passed on once it can be nothing else."""
    patience = 0 if types == {"string"} else _LONGEST_NULL if types == {"string", "null"} else float("inf")
    held: list[str] = []
    streaming = False
    while not (yield from closes()):
        held.append(source.spell((yield from source.take())))
        if streaming or len(held) > patience:
            emit(("" if streaming else '"') + escaped("".join(held)))
            held, streaming = [], True
    emit('"' if streaming else typed("".join(held), types))


def typed(text: str, types: Set[str]) -> str:
    """Bare text as JSON of one of the types, or of any if there are none. What fits no other is a string."""
    word = text.strip()
    numeric = not types or "integer" in types or "number" in types
    if numeric and types and "string" not in types:
        word = re.sub(r"^(-?)0+(?=[0-9])", r"\1", word)
    if numeric and _NUMBER.fullmatch(word):
        return word
    constant = _CONSTANTS.get(word)
    kind = "null" if constant == "null" else "boolean" if constant else {"[": "array", "{": "object"}.get(word[:1])
    if kind and (kind in types or "string" not in types) and (constant or _is_json(word)):
        return constant or word
    return f'"{escaped(text)}"'


def _is_json(text: str) -> bool:
    try:
        json.loads(text, parse_constant=int)  # which refuses NaN
    except (ValueError, RecursionError):
        return False
    return True


def _read_word(source: Source) -> Reading[str]:
    word = yield from source.take_while(lambda character: character.isalnum() or character in "+-._")
    if not word:
        raise MismatchError
    return word


def _read_string(source: Source, emit: Emit) -> Reading[None]:
    quote = yield from source.take()
    if (yield from source.exact(2 * quote)):
        quote *= 3
    emit('"')
    while not (yield from source.exact(quote)):
        character = yield from source.take()
        emit((yield from _read_escape(source)) if character == "\\" else escaped(source.spell(character)))
    emit('"')


def _read_escape(source: Source) -> Reading[str]:
    letter = yield from source.take()
    if letter in '"\\/bfnrt':
        return f"\\{letter}"
    if letter == "'":
        return letter
    digits = ""
    while len(digits) < _HEX_DIGITS.get(letter, 0) and re.fullmatch("[0-9a-fA-F]", (yield from source.peek())):
        digits += yield from source.take()
    if len(digits) != _HEX_DIGITS.get(letter) or int(digits, 16) > 0x10FFFF:
        return escaped(f"\\{source.spell(letter)}{digits}")  # such as a regex's \d, which the model forgot to double
    return json.dumps(chr(int(digits, 16)))[1:-1]
