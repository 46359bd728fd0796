"""The grammar of a whole reply: free thinking, and then the constrained answer or calls in the model's own form."""

import json
import re
from collections.abc import Collection, Container, Iterable, Mapping, Sequence
from typing import Any

from draftwire.chat.patterns import CallForm, ReasoningForm, fill, split
from draftwire.errors import require
from draftwire.generation import Tool
from draftwire.json_limits import schema_text
from draftwire.sampling import Frame, FrameSchema, require_frame_size
from draftwire.special_tokens import any_of
from orchestrator.text.parsing.parameters import Parameters, arguments_schema, call_schema
from orchestrator.text.parsing.parser import Syntax

_ANY_TEXT = "/(?s:.*)/"
_OBJECT_KEYWORDS = ("anyOf", "oneOf", "enum", "const", "minProperties", "maxProperties")
# Those of other types count too, since the text of a value that may be of several is read as whichever fits.
_VALUE_KEYWORDS = (
    *("pattern", "format", "minLength", "maxLength", "properties", "required", "items", "minItems", "maxItems"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
)


class FrameBuilder:
    """Each method returns a Lark expression, and may add the rules and schemas that it refers to."""

    def __init__(self, added_tokens: Mapping[str, int], special_ids: Container[int], stop_ids: Collection[int]) -> None:
        """`added_tokens` are by spelling. No text matches one, so the grammar has it by id."""
        self._ids = added_tokens
        self._added = re.compile(f"({any_of(added_tokens).pattern})")
        self._special_ids = special_ids
        self._stop_ids = stop_ids
        # A rule or a schema that is asked for again keeps its name.
        self._rules: dict[str, str] = {}
        self._schemas: dict[FrameSchema, str] = {}
        self._size = 0

    def build(self, syntax: Syntax) -> Frame:
        for tool in syntax.tools:
            if tool.strict:  # even if no rule refers to it, the target refuses it if it cannot be enforced
                self._schema(arguments_schema(tool), strict=True)
        start = self._start(syntax)
        rules = (name + definition for definition, name in self._rules.items())
        return Frame("\n".join([f"start: {start}", *rules]), tuple(self._schemas))

    def _start(self, syntax: Syntax) -> str:
        reasoning = syntax.reasoning if syntax.thinking != "over" else None
        endings = []
        if syntax.tools:
            form = syntax.forms[0]
            first = self._any_call(form, syntax.tools)
            endings.append(f"{self._literal(form.open)} {first} {self._more_calls(form, syntax)}")
        if not syntax.forced:
            endings.append(f"{self._literal(reasoning.answer if reasoning else '')} @answer")
        thought = self._thought(reasoning, syntax.thinking == "begun") if reasoning else ""
        return f"{thought} {either(endings)}"

    def _thought(self, form: ReasoningForm, begun: bool) -> str:
        if form.close in self._ids:  # any token at all, so that thinking is as it would be without a constraint
            excluded = ",".join(map(str, sorted({self._ids[form.close], *self._stop_ids})))
            thought = f"<[^{excluded}]>* {self._literal(form.close)}"
        else:
            thought = self._text_up_to(form.close)
        thought += " " + (self._literal(form.resume) or r"/\n{1,2}/?")
        space = "" if form.resume else r'"\n"?'
        return thought if begun else f"({space} {self._literal(fill(form.open))} {thought})?"

    def _any_call(self, form: CallForm, tools: Sequence[Tool]) -> str:
        if "{object}" in form.call:
            return self._rule(self._pattern(form.call, object=self._schema(call_schema(tools, form.keys))))
        return self._rule(either([self._call(form, tool) for tool in tools]))

    def _more_calls(self, form: CallForm, syntax: Syntax) -> str:
        """All that follows the first call."""
        # Some models end each call with a newline, which must not oblige them to make another.
        close = self._literal(form.close) or r'"\n"?'
        if form.between is None or syntax.most_calls == 1:
            return close
        return f"({self._literal(form.between)} {self._any_call(form, syntax.tools)})* {close}"

    def _call(self, form: CallForm, tool: Tool) -> str:
        if "{json}" in form.call:
            arguments = self._schema(arguments_schema(tool), tool.strict)
        else:
            arguments = self._arguments(form, tool)
        return self._pattern(form.call, name=quoted(tool.name), json=arguments, tags=arguments, keywords=arguments)

    def _arguments(self, form: CallForm, tool: Tool) -> str:
        """In the schema's order. `first` is for when none has been written yet, and so no separator is due."""
        parameters, separator = Parameters(tool), "" if form.argument else self._literal(", ")
        if tool.strict:
            _refuse_keywords(
                tool, parameters.variants(parameters.root), _OBJECT_KEYWORDS, "arguments that are not JSON"
            )
        first = rest = '""'
        for key in reversed(parameters.properties):
            argument = self._rule(self._argument(form, tool, parameters, key))
            optional = key not in parameters.required
            first = self._rule(f"{argument} {rest}" + (f" | {first}" if optional else ""))
            rest = self._rule(f"({separator} {argument}){'?' if optional else ''} {rest}")
        return first

    def _argument(self, form: CallForm, tool: Tool, parameters: Parameters, key: str) -> str:
        if not form.argument:
            return f'{quoted(key)} "=" {self._schema(parameters.schema_of(key), tool.strict)}'
        before, _, closing = form.argument.partition("{value}")
        types = parameters.types(key)
        variants = list(parameters.variants(parameters.properties[key]))
        choices = _string_choices(variants)
        if choices:
            value = f"{either(list(map(quoted, choices)))} {self._literal(closing)}"
            value = either([value, f'"null" {self._literal(closing)}']) if "null" in types else value
        elif "string" in types or not types:
            if tool.strict:
                _refuse_keywords(tool, variants, _VALUE_KEYWORDS, "a string without quotes")
            value = self._text_up_to(closing)
        else:
            value = f"{self._schema(parameters.schema_of(key), tool.strict)} {self._literal(closing)}"
        return f"{self._pattern(before, key=quoted(key))} {value}"

    def _text_up_to(self, closing: str) -> str:
        word = closing.split()[0]
        ending = self._added.split(word)[0]  # as much as is text
        rest = self._literal(closing[closing.index(word) + len(ending) :])
        if not ending:
            return f"{_ANY_TEXT} {rest}"
        # An added token ends the text by itself. Without one, the text must end at the first chance.
        text = self._terminal(f"{_ANY_TEXT} {quoted(ending)}")
        return f"{self._rule(text, '[lazy]' if ending == word else '')} {rest}"

    def _pattern(self, pattern: str, **slots: str) -> str:
        slots |= {"word": "/[A-Za-z0-9]{1,32}/", "": ""}
        return " ".join(f"{self._literal(literal)} {slots[slot]}" for literal, slot in split(fill(pattern)))

    def _literal(self, text: str) -> str:
        """Word by word, since the lexer never gives back what it has read of a longer alternative."""
        pieces: list[str] = []
        for index, piece in enumerate(self._added.split(text)):
            pieces += [f"<[{self._ids[piece]}]>"] if index % 2 else map(quoted, re.findall(r"\s|\S+", piece))
        return " ".join(pieces)

    def _rule(self, expression: str, options: str = "") -> str:
        return self._define("rule", f"{options}: {expression}")

    def _terminal(self, expression: str) -> str:
        return self._define("TEXT", f": {expression} ")  # the space tells it from a rule with the same expression

    def _define(self, kind: str, definition: str) -> str:
        if definition not in self._rules:
            self._rules[self._counted(definition)] = f"{kind}{len(self._rules)}"
        return self._rules[definition]

    def _schema(self, schema: Any, strict: bool | None = False) -> str:
        entry = FrameSchema(schema_text(schema), bool(strict))
        if entry not in self._schemas:
            self._counted(entry.text)
            self._schemas[entry] = f"@schema{len(self._schemas)}"
        return self._schemas[entry]

    def _counted(self, text: str) -> str:
        self._size += len(text)
        require_frame_size(self._size)
        return text


def _refuse_keywords(tool: Tool, schemas: Iterable[dict[str, Any]], keywords: Sequence[str], subject: str) -> None:
    for schema in schemas:
        for keyword in keywords:
            require(
                keyword not in schema, f"the tool {tool.name} is strict, and {keyword} cannot be enforced on {subject}"
            )


def _string_choices(variants: list[dict[str, Any]]) -> list[str]:
    """All the values that a schema allows, if it lists them and they are strings or null."""
    values: list[Any] = []
    for variant in variants:
        if "const" in variant:
            values.append(variant["const"])
        elif isinstance(variant.get("enum"), list):
            values += variant["enum"]
        elif variant.get("type", "null") != "null":
            return []
    values = [value for value in values if value is not None]
    return values if all(isinstance(value, str) for value in values) else []


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def either(expressions: list[str]) -> str:
    return f"({' | '.join(expressions)})"
