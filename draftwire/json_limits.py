"""The limits on JSON that users send, checked without recursion and before anything expands it."""

import json
from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import Any

from draftwire import limits
from draftwire.errors import InvalidRequestError, require
from draftwire.schemas import resolve

_CONTAINERS = (dict, list, tuple, Mapping)


def parse_json(data: bytes, what: str) -> Any:
    brackets = data.count(b"[") + data.count(b"{")
    require(brackets <= limits.MAX_BRACKETS, f"{what} has {brackets} brackets; the limit is {limits.MAX_BRACKETS}")
    try:
        return json.loads(data)
    except (ValueError, RecursionError) as error:
        raise InvalidRequestError(f"{what} is not JSON: {error}") from None


def require_bounded(value: Any, what: str, max_depth: int, max_values: int) -> None:
    level, values = [value], 0
    for _ in range(max_depth):
        values += sum(map(len, level))
        require(values <= max_values, f"{what} holds more than {max_values} values")
        level = [child for node in level for child in _children(node) if isinstance(child, _CONTAINERS)]
        if not level:
            return
    raise InvalidRequestError(f"{what} is nested more than {max_depth} levels deep")


def schema_text(schema: Any) -> str:
    """No longer than the client wrote it, since its size has a limit."""
    text = json.dumps(schema, separators=(",", ":"), ensure_ascii=False)
    validate_schema(text)
    return text


@lru_cache(4)  # every prompt of a request has the same one
def validate_schema(text: str) -> None:
    size = len(text.encode(errors="surrogatepass"))
    require(size <= limits.MAX_SCHEMA_BYTES, f"the JSON schema is over {limits.MAX_SCHEMA_BYTES} bytes")
    try:
        schema = json.loads(text)
    except RecursionError:
        raise InvalidRequestError(
            f"the JSON schema is nested more than {limits.MAX_SCHEMA_DEPTH} levels deep"
        ) from None
    except ValueError as error:
        raise InvalidRequestError(f"the JSON schema is not JSON: {error}") from None
    require(isinstance(schema, dict), "the JSON schema must be an object")
    require_bounded(schema, "the JSON schema", limits.MAX_SCHEMA_DEPTH, size)
    _require_short_chains(schema)


def _require_short_chains(schema: dict[str, Any]) -> None:
    """A grammar's compiler recurses once for each reference that it meets for the first time, and so does this walk."""
    seen: set[str] = set()
    chain = [_references(schema)]
    while chain:
        reference = next(chain[-1], None)
        if reference is None:
            chain.pop()
        elif reference not in seen:
            seen.add(reference)
            require(
                len(chain) <= limits.MAX_SCHEMA_REFERENCES,
                f"the JSON schema has a chain of more than {limits.MAX_SCHEMA_REFERENCES} references",
            )
            chain.append(_references(resolve(schema, reference)))


def _references(schema: Any) -> Iterator[str]:
    """Those outside its definitions, which count only when something refers to them."""
    pending = [schema]
    while pending:
        node = pending.pop()
        if isinstance(node, list):
            pending += node
        elif isinstance(node, dict):
            pending += (child for key, child in node.items() if key not in ("$defs", "definitions"))
            if isinstance(node.get("$ref"), str):
                yield node["$ref"]


def _children(node: Any) -> Any:
    return node if isinstance(node, list | tuple) else node.values()
