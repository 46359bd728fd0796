"""The grammar of a whole reply: free thinking, and then the constrained answer or calls in the model's own form."""

import json
import re
from collections.abc import Collection, Mapping
from typing import Any

from draftwire.errors import require
from draftwire.generation import Tool
from draftwire.json_limits import schema_text
from draftwire.sampling import Frame, FrameSchema, require_frame_size
from draftwire.special_tokens import any_of
from orchestrator.text.parsing.parameters import Parameters, arguments_schema, call_schema
from orchestrator.text.parsing.parser import Syntax
from orchestrator.text.parsing.patterns import CallForm, ReasoningForm, fill, split

_ANY_TEXT = "/(?s:.*)/"
_STRING_KEYWORDS = ("pattern", "format", "minLength", "maxLength")


class FrameBuilder:
    """Each method returns a Lark expression, and may add the rules and schemas that it refers to."""

    def __init__(self, added_tokens: Mapping[str, int], stop_ids: Collection[int]) -> None:
        """`added_tokens` are by spelling. No text matches one, so the grammar has it by id."""
        self._ids = added_tokens
        self._added = re.compile(f"({any_of(added_tokens).pattern})")
        self._stop_ids = stop_ids
        self._rules: list[str] = []
        self._schemas: list[FrameSchema] = []
        self._size = 0

    def build(self, syntax: Syntax) -> Frame:
        reasoning = syntax.reasoning if syntax.thinking != "over" else None
        endings = [self._calls(syntax)] if syntax.tools else []
        if not syntax.forced:
            endings.append(f"{self._literal(reasoning.answer if reasoning else '')} @answer")
        thought = self._thought(reasoning, syntax.thinking == "begun") if reasoning else ""
        return Frame("\n".join([f"start: {thought} {_either(endings)}", *self._rules]), tuple(self._schemas))

    def _thought(self, form: ReasoningForm, begun: bool) -> str:
        if form.close in self._ids:  # any token at all, so that thinking is as it would be without a constraint
            excluded = ",".join(map(str, sorted({self._ids[form.close], *self._stop_ids})))
            thought = f"<[^{excluded}]>* {self._literal(form.close)}"
        else:
            thought = self._text_up_to(form.close)
        thought += " " + (self._literal(form.resume) or r"/\n{1,2}/?")
        space = "" if form.resume else r'"\n"?'
        return thought if begun else f"({space} {self._literal(fill(form.open))} {thought})?"

    def _calls(self, syntax: Syntax) -> str:
        form, tools = syntax.forms[0], syntax.tools
        if "{object}" in form.call:
            for tool in tools:
                if tool.strict:  # nothing refers to it, but the target refuses it if it cannot be enforced
                    self._schema(arguments_schema(tool), True)
            call = self._rule(self._pattern(form.call, object=self._schema(call_schema(tools, False, form.keys))))
        else:
            call = self._rule(_either([self._call(form, tool) for tool in tools]))
        more = f"({self._literal(form.between)} {call})*" if form.between is not None and syntax.most_calls > 1 else ""
        # Some models end each call with a newline, which must not oblige them to make another.
        close = self._literal(form.close) or r'"\n"?'
        return f"{self._literal(form.open)} {call} {more} {close}"

    def _call(self, form: CallForm, tool: Tool) -> str:
        if "{json}" in form.call:
            arguments = self._schema(arguments_schema(tool), tool.strict)
        else:
            arguments = self._arguments(form, tool)
        return self._pattern(form.call, name=_text(tool.name), json=arguments, tags=arguments, keywords=arguments)

    def _arguments(self, form: CallForm, tool: Tool) -> str:
        """In the schema's order. `first` is for when none has been written yet, and so no separator is due."""
        parameters, separator = Parameters(tool), "" if form.argument else self._literal(", ")
        first = rest = '""'
        for key in reversed(parameters.properties):
            argument = self._rule(self._argument(form, tool, parameters, key))
            optional = key not in parameters.required
            first = self._rule(f"{argument} {rest}" + (f" | {first}" if optional else ""))
            rest = self._rule(f"({separator} {argument}){'?' if optional else ''} {rest}")
        return first

    def _argument(self, form: CallForm, tool: Tool, parameters: Parameters, key: str) -> str:
        if not form.argument:
            return f'{_text(key)} "=" {self._schema(parameters.schema_of(key), tool.strict)}'
        before, _, closing = form.argument.partition("{value}")
        types = parameters.types(key)
        variants = list(parameters.variants(parameters.properties[key]))
        choices = _string_choices(variants)
        if choices:
            value = f"{_either(list(map(_text, choices)))} {self._literal(closing)}"
            value = _either([value, f'"null" {self._literal(closing)}']) if "null" in types else value
        elif "string" in types or not types:
            for keyword in _STRING_KEYWORDS:
                require(
                    not (tool.strict and any(keyword in variant for variant in variants)),
                    f"the tool {tool.name} is strict, and {keyword} cannot be enforced on a string without quotes",
                )
            value = self._text_up_to(closing)
        else:
            value = f"{self._schema(parameters.schema_of(key), tool.strict)} {self._literal(closing)}"
        return f"{self._pattern(before, key=_text(key))} {value}"

    def _text_up_to(self, closing: str) -> str:
        word = closing.split()[0]
        ending = self._added.split(word)[0]  # as much as is text
        rest = self._literal(closing[closing.index(word) + len(ending) :])
        if not ending:
            return f"{_ANY_TEXT} {rest}"
        # An added token ends the text by itself. Without one, the text must end at the first chance.
        self._rules.append(f"TEXT{len(self._rules)}: {_ANY_TEXT} {_text(ending)}")
        return f"{self._rule(f'TEXT{len(self._rules) - 1}', '[lazy]' if ending == word else '')} {rest}"

    def _pattern(self, pattern: str, **slots: str) -> str:
        slots |= {"word": "/[A-Za-z0-9]{1,32}/", "": ""}
        return " ".join(f"{self._literal(literal)} {slots[slot]}" for literal, slot in split(fill(pattern)))

    def _literal(self, text: str) -> str:
        """Word by word, since the lexer never gives back what it has read of a longer alternative."""
        pieces: list[str] = []
        for index, piece in enumerate(self._added.split(text)):
            pieces += [f"<[{self._ids[piece]}]>"] if index % 2 else map(_text, re.findall(r"\s|\S+", piece))
        return " ".join(pieces)

    def _rule(self, expression: str, options: str = "") -> str:
        name = f"rule{len(self._rules)}"
        self._rules.append(f"{name}{options}: {self._counted(expression)}")
        return name

    def _schema(self, schema: Any, strict: bool | None = False) -> str:
        self._schemas.append(FrameSchema(self._counted(schema_text(schema)), bool(strict)))
        return f"@schema{len(self._schemas) - 1}"

    def _counted(self, text: str) -> str:
        self._size += len(text)
        require_frame_size(self._size)
        return text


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


def _text(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _either(expressions: list[str]) -> str:
    return f"({' | '.join(expressions)})"
