"""A tool's schema as a grammar in a form's own notation, for which llguidance's JSON compiler is of no use."""

import json
from typing import Any

from draftwire.chat.patterns import Notation
from draftwire.generation import Tool
from orchestrator.text.parsing.parameters import Parameters, arguments_schema
from orchestrator.text.parsing.rules import Rules, either, quoted, refuse_keywords

_ANY_KEY = r"""/[^\s:,"'<>\/{}\[\]][^\n:,"'<>{}\[\]]{0,63}/"""
_TYPES = ("string", "number", "boolean", "null", "array", "object")
_SCALARS = {
    "integer": "/-?(0|[1-9][0-9]*)/",
    "number": r"/-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][-+]?[0-9]+)?/",
    "boolean": '("true" | "false")',
    "null": '("null" | "None")',  # a template prints it as Python does
}
_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
_COMPOSITIONS = ("$ref", "anyOf", "oneOf", "allOf")
_ENFORCED = ("enum", "const", "properties", "required", "additionalProperties", "items", "minItems", "maxItems")
_NOT_ENFORCED = (
    *("pattern", "format", "minLength", "maxLength"),
    *("prefixItems", "patternProperties", "minProperties", "maxProperties"),
)


class NotationGrammar:
    def __init__(self, rules: Rules, notation: Notation, tool: Tool) -> None:
        self._rules = rules
        self._notation = notation
        self._tool = tool
        self._parameters = Parameters(tool)
        # A value's rule takes in the literal that follows it, since a string without quotes has no other end.
        self._end = rules.literal(notation.value_end)
        self._names: dict[str, str] = {}  # by the text of a schema, which may refer to itself
        self._pending: list[tuple[str, Any]] = []

    def arguments(self) -> str:
        root = arguments_schema(self._tool)
        for node in self._parameters.variants(root):
            self._refuse(node, "anyOf", "oneOf", "allOf", "enum", "const", *_NOT_ENFORCED)
        arguments = self._object(root)
        while self._pending:
            name, schema = self._pending.pop()
            self._rules.complete(name, either(self._alternatives(schema if isinstance(schema, dict) else {})))
        return arguments

    def _value(self, schema: Any) -> str:
        text = json.dumps(schema)
        if text not in self._names:
            self._names[text] = self._rules.declare()
            self._pending.append((self._names[text], schema))
        return self._names[text]

    def _alternatives(self, schema: dict[str, Any]) -> list[str]:
        self._refuse(schema, *_NOT_ENFORCED)
        if parts := self._parts(schema):
            return [self._value(part) for part in parts]
        choices = [schema["const"]] if "const" in schema else schema.get("enum")
        if isinstance(choices, list) and choices and not any(isinstance(each, list | dict) for each in choices):
            return [self._constant(choice) for choice in choices]
        self._refuse(schema, "enum", "const")
        types = self._parameters.types_of(schema)
        kinds = [kind for kind in (*_TYPES, "integer") if kind in types] or _TYPES
        if "string" in kinds and not self._notation.quote:  # any text passes for one, and may be read as a number
            self._refuse(schema, *_BOUNDS)
        return [self._of_type(kind, schema) for kind in kinds]

    def _parts(self, schema: dict[str, Any]) -> list[Any]:
        """The schemas that this one is only a choice among, if it is."""
        keyword = next((keyword for keyword in _COMPOSITIONS if keyword in schema), None)
        if keyword is None:
            return []
        parts = schema[keyword]
        if keyword == "$ref":
            parts = [self._parameters.referred_to(str(parts))]
        stands_alone = not any(other in schema for other in (*_COMPOSITIONS, *_ENFORCED, *_BOUNDS) if other != keyword)
        if stands_alone and isinstance(parts, list) and None not in parts and (keyword != "allOf" or len(parts) == 1):
            return parts
        self._refuse(schema, keyword)
        return []

    def _constant(self, value: Any) -> str:
        if isinstance(value, str):
            quote = self._rules.literal(self._notation.quote)
            return f"{quote} {quoted(value)} {quote} {self._end}"
        return f"{quoted(json.dumps(value))} {self._end}"

    def _of_type(self, kind: str, schema: dict[str, Any]) -> str:
        rules, notation = self._rules, self._notation
        bounds = {keyword: schema[keyword] for keyword in _BOUNDS if keyword in schema}
        match kind:
            case "string":
                return f"{rules.literal(notation.quote)} {rules.text_up_to(notation.quote + notation.value_end)}"
            case "object":
                value = self._object(schema)
            case "array":
                value = self._list(schema)
            case "integer" | "number" if bounds:
                value = rules.schema({"type": kind, **bounds}, self._tool.strict)
            case _:
                value = _SCALARS[kind]
        return f"{value} {self._end}"

    def _object(self, schema: dict[str, Any]) -> str:
        """It has only the members that the schema names, if that names any."""
        rules, parameters = self._rules, self._parameters
        properties, required = parameters.properties_of(schema), parameters.required_of(schema)
        others = parameters.part_of(schema, "additionalProperties")
        properties |= dict.fromkeys(sorted(required - properties.keys()), others)
        if properties or others is False:
            keys = [key for key in self._notation.ordered(properties) if properties[key] is not False]
            members = {key: self._member(quoted(key), properties[key]) for key in keys}
            inside = rules.in_order(members, required, rules.literal(self._notation.comma))
        else:
            inside = self._repeated(self._member(_ANY_KEY, others))
        return self._enclosed(inside, self._notation.braces)

    def _list(self, schema: dict[str, Any]) -> str:
        items, key = self._parameters.part_of(schema, "items"), self._notation.item_key
        item = self._member(quoted(key), items) if key else self._value(items)
        least, most = schema.get("minItems"), 0 if items is False else schema.get("maxItems")
        return self._enclosed(self._repeated(item, least, most), self._notation.brackets)

    def _member(self, key: str, schema: Any) -> str:
        pattern = self._notation.member.replace("{value}" + self._notation.value_end, "{value}")
        return self._rules.pattern(pattern, key=key, value=self._value(schema))

    def _repeated(self, item: str, least: Any = None, most: Any = None) -> str:
        if most == 0:
            return '""'
        fewest_more = int(least) - 1 if _is_count(least) else 0
        most_more = int(most) - 1 if _is_count(most) else ""
        item = self._rules.rule(item)
        items = f"{item} ({self._rules.literal(self._notation.comma)} {item}){{{fewest_more},{most_more}}}"
        return items if _is_count(least) else f"({items})?"

    def _enclosed(self, inside: str, marks: tuple[str, str]) -> str:
        return f"{self._rules.literal(marks[0])} {inside} {self._rules.literal(marks[1])}"

    def _refuse(self, schema: dict[str, Any], *keywords: str) -> None:
        if self._tool.strict:
            refuse_keywords(self._tool, [schema], keywords, "arguments that are not JSON")


def _is_count(value: Any) -> bool:
    return isinstance(value, int | float) and value >= 1
