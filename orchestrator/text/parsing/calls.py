"""Reading tool calls in any form. Once a call has begun it stays one, however it goes on."""

import secrets
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import pairwise

from draftwire.chat.patterns import CallForm, split
from draftwire.generation import Part, Tool
from orchestrator.text.parsing.notation_reader import NotationReader
from orchestrator.text.parsing.parameters import Parameters
from orchestrator.text.parsing.source import MismatchError, Reading, Source
from orchestrator.text.parsing.values import escaped, read_bare, read_text, read_typed, read_value

_ARGUMENT_KEYS = ("arguments", "parameters")
_OTHER_KEYS = ("type", "id")  # that may come before the name in an object that nothing marks as a call


class CallReader:
    def __init__(self, source: Source, tools: Sequence[Tool], most: float, emit: Callable[[Part], None]) -> None:
        """Calls beyond the `most` are read, and dropped."""
        self.count = 0
        self._source = source
        self._tools = {tool.name: Parameters(tool) for tool in tools}
        self._strict = {tool.name for tool in tools if tool.strict}
        self._most = most
        self._emit = emit
        self._name = ""
        self._separator = ""  # in front of the next argument

    def read(self, form: CallForm) -> Reading[bool]:
        """A run of calls. If there is none, the source is left where that became clear."""
        source, first = self._source, self.count
        with suppress(MismatchError):
            yield from source.expect(form.open)
            while (yield from self._read_call(form, follows=self.count > first)):
                pass
            if self.count > first:
                yield from source.literal(form.close, may_stop_short=True)
        if self.count > first and source.exhausted:  # what is left is the stump of a tag, or of another call
            source.position = len(source.characters)
        return self.count > first

    def begin(self, name: str) -> None:
        self.count += 1
        self._name, self._separator = name, "{"
        if self.count <= self._most:
            self._emit(Part("call", name, f"call_{secrets.token_hex(12)}"))

    def _read_call(self, form: CallForm, follows: bool) -> Reading[bool]:
        source, start, count = self._source, self._source.position, self.count
        try:
            if follows:
                yield from source.literal(form.between or "")
                yield from source.take_while(lambda character: character.isspace() or character in ",;")
            yield from self._read_slots(form)
        except MismatchError:
            if not follows or self.count > count:
                raise
            source.position = start
            return False
        return True

    def _read_slots(self, form: CallForm) -> Reading[None]:
        source, pieces, name = self._source, split(form.call), ""
        for (literal, slot), (following, _) in pairwise(pieces):
            yield from source.expect(literal)
            match slot:
                case "name":
                    name = yield from self._read_name()
                case "object":
                    yield from self._read_objects(form)
                case "json":
                    if not (yield from source.sees("{")):
                        raise MismatchError
                    self.begin(name)
                    yield from self._read_json()
                case "keywords":
                    self.begin(name)
                    yield from self._read_keywords(following)
                case "tags":
                    yield from self._read_tags(name, form, following)
                case "values" if form.notation:
                    reader = NotationReader(source, form.notation, self._tools[name], self._write)
                    if not (yield from reader.sees_object()):
                        raise MismatchError
                    self.begin(name)
                    yield from reader.read_arguments()
                case _:
                    yield from source.up_to(following)
        yield from source.literal(pieces[-1][0], may_stop_short=True)

    def _read_name(self) -> Reading[str]:
        """The longest of the tools' names that the text has next, as a whole word."""
        source, length, name = self._source, 0, ""
        yield from source.skip_space()
        candidates = list(self._tools)
        while candidates:
            character = yield from source.peek(length)
            if not (character.isalnum() or character in ("_", "-")):
                name = next((each for each in candidates if len(each) == length), name)
            candidates = [each for each in candidates if character and each[length : length + 1] == character]
            length += 1
        if not name:
            raise MismatchError
        source.position += len(name)
        return name

    def _read_objects(self, form: CallForm) -> Reading[None]:
        """Models put a list where their form has one object."""
        listed = yield from self._source.literal("[")
        yield from self._read_object(form)
        while listed and (yield from self._source.literal(",")):
            yield from self._read_object(form)
        if listed:
            yield from self._source.literal("]")

    def _read_object(self, form: CallForm) -> Reading[None]:
        source, name, count, early = self._source, "", self.count, None
        yield from source.expect("{")
        while not (yield from source.literal("}")):
            key = yield from read_text(source)
            yield from source.expect(":")
            if key == form.keys[0] and not name:
                name = yield from read_text(source)
                if name not in self._tools:
                    raise MismatchError
            elif key in _ARGUMENT_KEYS and name and self.count == count:
                self.begin(name)
                yield from self._read_json()
            elif form.bare and not name and key not in (*_ARGUMENT_KEYS, *_OTHER_KEYS):
                raise MismatchError
            else:
                early = source.position if key in _ARGUMENT_KEYS else early
                yield from read_value(source, lambda text: None)
            yield from source.literal(",")
        if self.count > count:
            return
        if not name or (form.bare and early is None):
            raise MismatchError
        if form.bare and name in self._strict:  # its arguments came before its name, so no grammar has held them
            raise MismatchError
        self.begin(name)
        if early is None:
            self._end()
            return
        end, source.position = source.position, early  # the arguments came before the name, which gives their types
        yield from self._read_json()
        source.position = end

    def _read_json(self) -> Reading[None]:
        source = self._source
        if (yield from source.sees('"')):  # JSON inside a string, as OpenAI's API has it
            self._write((yield from read_text(source)) or "{}")
            return
        if not (yield from source.literal("null")):
            yield from source.expect("{")
            while not (yield from source.literal("}")):
                key = yield from read_text(source)
                yield from source.expect(":")
                yield from read_typed(source, self._begin_argument(key), self._write)
                yield from source.literal(",")
        self._end()

    def _read_keywords(self, closing: str) -> Reading[None]:
        source = self._source
        while not (yield from source.sees(closing)):
            key = (yield from source.up_to("=")).strip()
            yield from source.expect("=")
            yield from read_typed(source, self._begin_argument(key), self._write)
            yield from source.literal(",")
        self._end()

    def _read_tags(self, name: str, form: CallForm, closing: str) -> Reading[None]:
        source, pieces, key = self._source, split(form.argument), ""
        opening = pieces[0][0]
        if not ((yield from source.sees(opening)) or (yield from source.sees(closing))):
            raise MismatchError
        self.begin(name)
        while (yield from source.sees(opening)):
            for (literal, slot), (following, _) in pairwise(pieces):
                yield from source.expect(literal)
                if slot == "key":
                    key = source.spell((yield from source.up_to(following))).strip()
                elif slot == "value":
                    yield from self._read_bare(self._begin_argument(key), following, (opening, closing), form.verbatim)
                else:
                    yield from source.up_to(following)
        # A model may leave out the last tags, but an output that was cut off must not pass for a whole call.
        if not (yield from source.sees(closing.split()[0])):
            raise MismatchError
        self._end()

    def _read_bare(
        self, types: set[str], closing: str, successors: Sequence[str], verbatim: tuple[str, str] | None
    ) -> Reading[None]:
        """A value without quotes."""
        source, padded = self._source, closing.startswith("\n")
        if padded:
            yield from source.exact("\n")
        closings = [closing]
        if verbatim and (yield from source.exact(source.mark(verbatim[0]))):
            closings.insert(0, verbatim[1] + closing)
            types = types if types and "string" not in types else {"string"}
        elif types and "string" not in types and ((yield from source.sees("{")) or (yield from source.sees("["))):
            yield from read_value(source, self._write)
            yield from source.expect(closing)
            return
        yield from read_bare(source, types, lambda: self._closes(closings, successors, padded), self._write)

    def _closes(self, closings: Sequence[str], successors: Sequence[str], padded: bool) -> Reading[bool]:
        """A value may hold its own closing tag, so that ends it only in front of what may follow an argument."""
        source, start = self._source, self._source.position
        for closing in closings:
            if padded:
                yield from source.exact("\n")
            if (yield from source.exact(source.mark(closing).strip())):
                for successor in successors:
                    if (yield from source.sees(successor)) or source.exhausted:
                        return True
            if source.exhausted:
                raise MismatchError
            source.position = start
        return False

    def _begin_argument(self, key: str) -> set[str]:
        self._write(f'{self._separator}"{escaped(self._source.spell(key))}": ')
        self._separator = ", "
        return self._tools[self._name].types(key)

    def _end(self) -> None:
        self._write("{}" if self._separator == "{" else "}")

    def _write(self, text: str) -> None:
        if self.count <= self._most:
            self._emit(Part("arguments", text))
