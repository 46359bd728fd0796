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
        found = (node.get("properties") for node in self.variants(self.root))
        return {key: schema for each in found if isinstance(each, dict) for key, schema in each.items()}

    @cached_property
    def required(self) -> set[str]:
        found = (node.get("required") for node in self.variants(self.root, ("allOf",)))
        return {key for each in found if isinstance(each, list) for key in each if isinstance(key, str)}

    def types(self, key: str) -> set[str]:
        """Empty if the schema does not say."""
        types: set[str] = set()
        for node in self.variants(self.properties.get(key)):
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
                    nodes.append(resolve(self.root, node["$ref"]))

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


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
