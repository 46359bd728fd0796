"""The grammar of a whole reply: free thinking, and then the constrained answer or calls in the model's own form."""

from collections.abc import Collection, Container, Mapping, Sequence
from typing import Any

from draftwire.chat.patterns import CallForm, ReasoningForm, fill
from draftwire.generation import Tool
from draftwire.sampling import Frame
from orchestrator.text.parsing.notation_grammar import NotationGrammar
from orchestrator.text.parsing.parameters import Parameters, arguments_schema, call_schema
from orchestrator.text.parsing.parser import Syntax
from orchestrator.text.parsing.rules import Rules, either, quoted, refuse_keywords

_OBJECT_KEYWORDS = ("anyOf", "oneOf", "enum", "const", "minProperties", "maxProperties")
# Those of other types count too, since the text of a value that may be of several is read as whichever fits.
_VALUE_KEYWORDS = (
    *("pattern", "format", "minLength", "maxLength", "properties", "required", "items", "minItems", "maxItems"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
)


class FrameBuilder(Rules):
    def __init__(self, added_tokens: Mapping[str, int], special_ids: Container[int], stop_ids: Collection[int]) -> None:
        super().__init__(added_tokens)
        self._special_ids = special_ids
        self._stop_ids = stop_ids

    def build(self, syntax: Syntax) -> Frame:
        for tool in syntax.tools:
            if tool.strict:  # even if no rule refers to it, the target refuses it if it cannot be enforced
                self.schema(arguments_schema(tool), strict=True)
        return self.frame(self._start(syntax))

    def _start(self, syntax: Syntax) -> str:
        reasoning = syntax.reasoning if syntax.thinking != "over" else None
        endings = []
        if syntax.tools:
            form = syntax.forms[0]
            first = self._any_call(form, syntax.tools)
            endings.append(f"{self.literal(form.lead + form.open)} {first} {self._more_calls(form, syntax)}")
        if not syntax.forced:
            endings.append(f"{self.literal(reasoning.answer if reasoning else '')} @answer")
        thought = self._thought(reasoning, syntax.thinking == "begun") if reasoning else ""
        return f"{thought} {either(endings)}"

    def _thought(self, form: ReasoningForm, begun: bool) -> str:
        if form.close in self._ids:  # any token at all, so that thinking is as it would be without a constraint
            excluded = ",".join(map(str, sorted({self._ids[form.close], *self._stop_ids})))
            thought = f"<[^{excluded}]>* {self.literal(form.close)}"
        else:
            thought = self.text_up_to(form.close)
        thought += " " + (self.literal(form.resume) or r"/\n{1,2}/?")
        space = "" if form.resume else r'"\n"?'
        return thought if begun else f"({space} {self.literal(fill(form.open))} {thought})?"

    def _any_call(self, form: CallForm, tools: Sequence[Tool]) -> str:
        if "{object}" in form.call:
            return self.rule(self.pattern(form.call, object=self.schema(call_schema(tools, form.keys))))
        return self.rule(either([self._call(form, tool) for tool in tools]))

    def _more_calls(self, form: CallForm, syntax: Syntax) -> str:
        """All that follows the first call."""
        # Some models end each call with a newline, which must not oblige them to make another.
        close = self.literal(form.close) or r'"\n"?'
        if form.between is None or syntax.most_calls == 1:
            return close
        return f"({self.literal(form.between)} {self._any_call(form, syntax.tools)})* {close}"

    def _call(self, form: CallForm, tool: Tool) -> str:
        if "{json}" in form.call:
            arguments = self.schema(arguments_schema(tool), tool.strict)
        elif form.notation:
            arguments = NotationGrammar(self, form.notation, tool).arguments()
        else:
            arguments = self._arguments(form, tool)
        slots = dict.fromkeys(("json", "tags", "keywords", "values"), arguments)
        return self.pattern(form.call, name=quoted(tool.name), **slots)

    def _arguments(self, form: CallForm, tool: Tool) -> str:
        parameters, separator = Parameters(tool), "" if form.argument else self.literal(", ")
        if tool.strict:
            refuse_keywords(tool, parameters.variants(parameters.root), _OBJECT_KEYWORDS, "arguments that are not JSON")
        arguments = {key: self._argument(form, tool, parameters, key) for key in parameters.properties}
        return self.in_order(arguments, parameters.required, separator)

    def _argument(self, form: CallForm, tool: Tool, parameters: Parameters, key: str) -> str:
        if not form.argument:
            return f'{quoted(key)} "=" {self.schema(parameters.schema_of(key), tool.strict)}'
        before, _, closing = form.argument.partition("{value}")
        types = parameters.types(key)
        variants = list(parameters.variants(parameters.properties[key]))
        choices = _string_choices(variants)
        if choices:
            value = f"{either(list(map(quoted, choices)))} {self.literal(closing)}"
            value = either([value, f'"null" {self.literal(closing)}']) if "null" in types else value
        elif "string" in types or not types:
            if tool.strict:
                refuse_keywords(tool, variants, _VALUE_KEYWORDS, "a string without quotes")
            value = self.text_up_to(closing)
        else:
            value = f"{self.schema(parameters.schema_of(key), tool.strict)} {self.literal(closing)}"
        return f"{self.pattern(before, key=quoted(key))} {value}"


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
