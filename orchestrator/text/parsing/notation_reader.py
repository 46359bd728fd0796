"""Turning arguments in a form's own notation into JSON, as they are written."""

from functools import partial
from typing import Any

from draftwire.chat.patterns import Notation, fill, split
from orchestrator.text.parsing.parameters import Parameters
from orchestrator.text.parsing.source import MismatchError, Reading, Source
from orchestrator.text.parsing.values import Emit, escaped, read_bare, read_text, read_typed

_DEEPEST = 64


class NotationReader:
    def __init__(self, source: Source, notation: Notation, parameters: Parameters, emit: Emit) -> None:
        self._source = source
        self._notation = notation
        self._parameters = parameters
        self._emit = emit
        (self._before_key, _), (self._after_key, _), *_ = split(notation.member)
        self._depth = 0

    def sees_object(self) -> Reading[bool]:
        return self._source.sees(self._notation.braces[0] or self._before_key)

    def read_arguments(self) -> Reading[None]:
        return self._read_object(self._parameters.root)

    def _read_object(self, schema: Any) -> Reading[None]:
        source, (opening, closing) = self._source, self._notation.braces
        properties = self._parameters.properties_of(schema)
        yield from source.expect(opening)
        separator = "{"
        while not (yield from self._ends(closing)):
            key = yield from self._read_key(properties)
            self._emit(f'{separator}"{escaped(key)}": ')
            separator = ", "
            yield from self._read_value(self._parameters.member_of(schema, key))
            yield from self._finish_member()
        self._emit("{}" if separator == "{" else "}")

    def _read_list(self, schema: Any) -> Reading[None]:
        source, (opening, closing) = self._source, self._notation.brackets
        items = self._parameters.part_of(schema, "items")
        yield from source.expect(opening)
        separator = "["
        while not (yield from self._ends(closing)):
            if self._notation.item_key:
                yield from self._read_key({})
            self._emit(separator)
            separator = ", "
            yield from self._read_value(items)
            yield from self._finish_member()
        self._emit("[]" if separator == "[" else "]")

    def _ends(self, closing: str) -> Reading[bool]:
        """Without a bracket of its own, an object or a list ends at the closing tag of what holds it."""
        if closing:
            return self._source.literal(closing)
        return self._source.sees(self._notation.value_end)

    def _read_key(self, properties: dict[str, Any]) -> Reading[str]:
        source, quote = self._source, self._notation.quote
        yield from source.expect(self._before_key)
        yield from source.skip_space()
        for key in properties:  # nothing is escaped, so only the schema can tell where such a key ends
            if self._after_key in key and (yield from source.exact(key + self._after_key)):
                return key
        if quote and (yield from source.peek()) in ('"', "'"):  # models quote a key that is no identifier
            key = yield from read_text(source)
        elif quote and (yield from source.literal(quote)):
            key = yield from source.up_to(quote)
            yield from source.expect(quote)
        else:
            key = (yield from source.up_to(self._after_key)).strip()
        yield from source.expect(self._after_key)
        return source.spell(key)

    def _finish_member(self) -> Reading[None]:
        source, ending = self._source, self._notation.member.partition("{value}")[2]
        before, key, after = ending.partition("{key}")
        yield from source.expect(before)
        if key:
            yield from source.up_to(after)
            yield from source.expect(after)
        yield from source.literal(self._notation.comma)

    def _read_value(self, schema: Any) -> Reading[None]:
        self._depth += 1
        if self._depth > _DEEPEST:
            raise MismatchError
        types = self._parameters.types_of(schema)
        if self._notation.quote:
            yield from self._read_marked_value(schema, types)
        else:
            yield from self._read_tagged_value(schema, types)
        self._depth -= 1

    def _read_marked_value(self, schema: Any, types: set[str]) -> Reading[None]:
        """Quotes and brackets say what it is."""
        source, notation = self._source, self._notation
        if (yield from source.literal(notation.quote)):
            if not types or "string" in types:
                types = {"string"}
            yield from read_bare(source, types, partial(self._is_at, notation.quote), self._emit)
            yield from source.expect(notation.quote)
        elif (yield from source.sees(notation.braces[0])):
            yield from self._read_object(schema)
        elif (yield from source.sees(notation.brackets[0])):
            yield from self._read_list(schema)
        else:
            yield from read_typed(source, types, self._emit)

    def _read_tagged_value(self, schema: Any, types: set[str]) -> Reading[None]:
        """Only tags inside it show a list or an object, so the schema has to say what an empty one is."""
        source, notation = self._source, self._notation
        is_list = "array" in types and "object" not in types
        if (yield from source.sees(notation.value_end)):
            has_parts = "string" not in types and bool(types & {"array", "object"})
        else:
            has_parts = types != {"string"} and (yield from source.sees(self._before_key))
            if not types or types >= {"array", "object"}:
                first_item = fill(notation.member.partition("{value}")[0], key=notation.item_key)
                is_list = yield from source.sees(first_item)
        if not has_parts:
            yield from read_bare(source, types, partial(self._is_at, notation.value_end), self._emit)
        elif is_list:
            yield from self._read_list(schema)
        else:
            yield from self._read_object(schema)

    def _is_at(self, closing: str) -> Reading[bool]:
        source, start = self._source, self._source.position
        found = yield from source.exact(source.mark(closing))
        if source.exhausted:  # the stump of a closing tag is no part of the value
            raise MismatchError
        source.position = start
        return found
