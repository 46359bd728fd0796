"""A JSON schema as llguidance takes it: whole if it is strict, and otherwise without what cannot be enforced."""

import json
from typing import Any

from llguidance import LLMatcher

from draftwire.errors import InvalidRequestError, first_line
from draftwire.schemas import subschemas

# A space, or a new line with its indent. Free whitespace would let a model pad for ever, and none at all forces it
# off the layout that it knows, and into odd keys.
_STYLE = {"whitespace_pattern": r" |\n {0,40}"}
_LENIENT = {**_STYLE, "lenient": True, "coerce_one_of": True}

# Keywords that llguidance has, but not with every value, and the type that each applies to.
_PARTLY_ENFORCED = {
    "pattern": "string",
    "patternProperties": "object",
    **dict.fromkeys(("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"), "number"),
}


def schema_grammar(text: str, strict: bool) -> str:
    schema = json.loads(text)
    problem = _problem(schema, _STYLE)
    if not problem:
        return _grammar(schema, _STYLE)
    dropped = _drop_unenforceable(schema)
    if fault := _problem(schema, _LENIENT):
        raise InvalidRequestError(f"the JSON schema cannot be followed: {first_line(ValueError(fault))}")
    if strict:
        cause = dropped[0] if dropped else _without_advice(problem)
        raise InvalidRequestError(f"a part of the JSON schema cannot be enforced: {cause}")
    return _grammar(schema, _LENIENT)


def _drop_unenforceable(schema: Any) -> list[str]:
    dropped = []
    for node in subschemas(schema):
        for keyword, kind in _PARTLY_ENFORCED.items():
            if keyword in node and _problem(_alone(keyword, node[keyword], kind), _LENIENT):
                dropped.append(f"{keyword} {json.dumps(node.pop(keyword))[:200]}")
                if keyword == "patternProperties":  # or the keys that it allowed would be forbidden
                    node.pop("additionalProperties", None)
    return dropped


def _alone(keyword: str, value: Any, kind: str) -> dict[str, Any]:
    return {"type": kind, keyword: {pattern: {} for pattern in value} if isinstance(value, dict) else value}


def _without_advice(problem: str) -> str:
    """llguidance suggests an option of its own, which no client can set."""
    return "oneOf, whose alternatives overlap" if "coerce_one_of" in problem else first_line(ValueError(problem))


def _problem(schema: Any, options: Any) -> str:
    return LLMatcher.validate_grammar(_grammar(schema, options))


def _grammar(schema: Any, options: Any) -> str:
    return LLMatcher.grammar_from_json_schema(schema, defaults=options)
