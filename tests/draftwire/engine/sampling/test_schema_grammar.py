"""The schemas that pydantic and zod write."""

import json

import pytest

from draftwire.engine.sampling.grammar import Grammars
from draftwire.errors import InvalidRequestError
from draftwire.generation import Tool
from draftwire.info import TokenizerBundle
from draftwire.sampling import SamplingParams
from draftwire.v1 import common_pb2 as pb
from draftwire.wire.common import decode_sampling
from orchestrator.text.parsing.parameters import Parameters, call_schema
from tests.support.models import EOS, VOCAB
from tests.support.scripted_model import byte_tokenizer

GRAMMARS = Grammars(TokenizerBundle(byte_tokenizer(markers=()).to_str(), {}, {}, (EOS,), {}, None), VOCAB)


def allows(schema, value, strict=False):
    grammar = GRAMMARS.build(SamplingParams(json_schema=json.dumps(schema), strict=strict))
    for token in [*json.dumps(value).encode(), EOS]:
        if not grammar.allowed()[token]:
            return False
        grammar.commit(token)
    return True


def kind(name):
    return {"type": "object", "properties": {"kind": {"const": name}}, "required": ["kind"]}


@pytest.mark.parametrize(
    ("schema", "good", "bad", "cause"),
    [
        ({"type": "object", "propertyNames": {"maxLength": 3}}, {"a": 1}, [], "propertyNames"),
        ({"type": "array", "items": {"type": "integer"}, "uniqueItems": True}, [1, 2], ["a"], "uniqueItems"),
        ({"type": "string", "format": "cuid2"}, "a", 1, "format: cuid2"),
        ({"type": "string", "pattern": "^(?!x).*$", "maxLength": 2}, "ab", "abc", r"pattern .*\?!x"),
        ({"type": "number", "minimum": 0, "maximum": 1.7976931348623157e308}, 1.5, -1, "maximum"),
        ({"oneOf": [{"type": "number"}, {"type": "integer"}]}, 1.5, "a", "oneOf, whose alternatives overlap"),
        (
            {"type": "object", "patternProperties": {"^a": {}, "b$": {}}, "additionalProperties": False},
            {"a": 1},
            1,
            "patternP",
        ),
    ],
)
def test_what_cannot_be_enforced_is_refused_only_under_strict_and_the_rest_holds(schema, good, bad, cause):
    assert allows(schema, good) and not allows(schema, bad)
    with pytest.raises(InvalidRequestError, match=f"a part of the JSON schema cannot be enforced: .*{cause}"):
        allows(schema, good, strict=True)


@pytest.mark.parametrize("strict", [False, True])
def test_a_discriminated_union_is_enforced(strict):
    schema = {
        "oneOf": [{"$ref": "#/$defs/a"}, {"$ref": "#/$defs/b"}],
        "discriminator": {"propertyName": "kind"},
        "$defs": {"a": kind("a"), "b": kind("b")},
    }
    assert allows(schema, {"kind": "b"}, strict) and not allows(schema, {"kind": "c"}, strict)


def test_a_property_named_like_a_keyword_is_left_alone():
    schema = {"properties": {"pattern": {"const": {"pattern": "(?!"}}}, "required": ["pattern"], "not": {}}
    assert allows(schema, {"pattern": {"pattern": "(?!"}}) and not allows(schema, {"pattern": {}})


@pytest.mark.parametrize("reference", ["#/$defs/day", "https://example.com/trip#/$defs/day", "#/properties/first"])
def test_a_tool_with_an_id_and_a_reference_to_itself(reference):
    properties = {"first": {"const": 1}, "day": {"$ref": reference}}
    tool = Tool(
        "f", parameters={"$id": "https://example.com/trip", "properties": properties, "$defs": {"day": {"const": 1}}}
    )
    for day in (1, 2):
        assert allows(call_schema([tool]), {"name": "f", "arguments": {"day": day}}) == (day == 1)
        assert allows(Parameters(tool).schema_of("day"), day) == (day == 1)


def test_a_request_that_does_not_mention_strict_is_strict():
    message = pb.SamplingParams(json_schema='{"type": "array", "uniqueItems": true}')
    with pytest.raises(InvalidRequestError, match="uniqueItems"):
        GRAMMARS.build(SamplingParams(**decode_sampling(message)))
