"""Finding one's way in a JSON schema that a user wrote, which may be malformed or refer to itself."""

from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

_MAPS = ("properties", "patternProperties", "dependentSchemas", "$defs", "definitions")
_DATA = ("const", "default", "enum", "examples")


def subschemas(schema: Any) -> Iterator[dict[str, Any]]:
    """The schema and all those inside it. Each may be changed before the next is asked for."""
    pending = [schema]
    while pending:
        node = pending.pop()
        if isinstance(node, list):
            pending += node
        elif isinstance(node, dict):
            yield node
            for key, child in node.items():
                if key in _MAPS and isinstance(child, dict):
                    pending += child.values()
                elif key not in _DATA:
                    pending.append(child)


def resolve(schema: Any, reference: str) -> Any:
    """None for what is not a pointer into the schema itself, which is for the compiler to judge."""
    for step in unquote(reference.partition("#")[2]).split("/")[1:]:
        try:
            schema = schema[int(step) if isinstance(schema, list) else step.replace("~1", "/").replace("~0", "~")]
        except (LookupError, TypeError, ValueError):
            return None
    return schema if "#/" in reference else None
