"""What a tool's JSON schema says about its arguments."""

import json
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import islice
from typing import Any

from draftwire.generation import Tool
from draftwire.schemas import resolve, subschemas

_MOST_VARIANTS = 256  # of one argument; a schema may refer to itself
_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}


class Parameters:
    def __init__(self, tool: Tool) -> None:
        self.root = tool.parameters or {}

    @cached_property
    def properties(self) -> dict[str, Any]:
        return self.properties_of(self.root)

    @cached_property
    def required(self) -> set[str]:
        return self.required_of(self.root)

    def properties_of(self, schema: Any) -> dict[str, Any]:
        found = (node.get("properties") for node in self.variants(schema))
        return {key: part for each in found if isinstance(each, dict) for key, part in each.items()}

    def required_of(self, schema: Any) -> set[str]:
        found = (node.get("required") for node in self.variants(schema, ("allOf",)))
        return {key for each in found if isinstance(each, list) for key in each if isinstance(key, str)}

    def part_of(self, schema: Any, keyword: str) -> Any:
        """Such as the schema of its `items`, from whichever of its variants have one."""
        return _any_of([node[keyword] for node in self.variants(schema) if keyword in node])

    def member_of(self, schema: Any, key: str) -> Any:
        found = (node.get("properties") for node in self.variants(schema))
        named = [each[key] for each in found if isinstance(each, dict) and key in each]
        return _any_of(named) or self.part_of(schema, "additionalProperties")

    def types(self, key: str) -> set[str]:
        return self.types_of(self.properties.get(key))

    def types_of(self, schema: Any) -> set[str]:
        """Empty if the schema does not say."""
        types: set[str] = set()
        for node in self.variants(schema):
            types.update(name for name in _as_list(node.get("type")) if isinstance(name, str))
            values = [node["const"]] if "const" in node else _as_list(node.get("enum", []))
            types.update(_TYPES.get(type(value), "null") for value in values)
        return types

    def variants(self, schema: Any, keywords: Sequence[str] = ("allOf", "anyOf", "oneOf")) -> Iterator[dict[str, Any]]:
        """The schema, and those that it is made of."""
        nodes = [schema]
        for node in islice(nodes, _MOST_VARIANTS):
            if isinstance(node, dict):
                yield node
                nodes += (part for keyword in keywords for part in _as_list(node.get(keyword, []))[:_MOST_VARIANTS])
                if isinstance(node.get("$ref"), str):
                    nodes.append(self.referred_to(node["$ref"]))

    def referred_to(self, reference: str) -> Any:
        return self.root if reference == "#" else resolve(self.root, reference)

    def schema_of(self, key: str) -> Any:
        """One argument's, standing alone."""
        schema = self.properties[key]
        if not any("$ref" in node for node in subschemas(schema)):
            return schema if isinstance(schema, dict) else {}
        root = _moved(self.root, self.root, "#/$defs/tool")
        return {"$defs": {"tool": root}, "allOf": [_moved(schema, self.root, "#/$defs/tool")]}


def arguments_schema(tool: Tool) -> dict[str, Any]:
    return {"type": "object", **(tool.parameters or {"additionalProperties": False})}


def call_schema(tools: Sequence[Tool], keys: tuple[str, str] = ("name", "arguments")) -> dict[str, Any]:
    """The JSON schema of an object with the name and the arguments of any of these."""
    options = [
        {
            "type": "object",
            "properties": dict(zip(keys, ({"const": tool.name}, {"$ref": f"#/$defs/{index}"}), strict=True)),
            "required": list(keys),
            "additionalProperties": False,
        }
        for index, tool in enumerate(tools)
    ]
    schemas = enumerate(map(arguments_schema, tools))
    definitions = {str(index): _moved(schema, schema, f"#/$defs/{index}") for index, schema in schemas}
    return {"$defs": definitions, "anyOf": options}


def _moved(schema: Any, root: Any, place: str) -> Any:
    """A copy of a part of `root`, whose references hold once `root` lies at `place` in another schema."""
    copy, own = json.loads(json.dumps(schema)), ("", root.get("$id"))
    for node in subschemas(copy):
        if node.get("$id") in own:
            node.pop("$id", None)
            node.pop("$schema", None)
        if isinstance(node.get("$ref"), str):
            document, _, pointer = node["$ref"].partition("#")
            if document in own and pointer[:1] in ("", "/"):
                node["$ref"] = place + pointer
    return copy


def _any_of(schemas: list[Any]) -> Any:
    return {"anyOf": schemas} if len(schemas) > 1 else next(iter(schemas), None)


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
