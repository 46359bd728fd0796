"""Any message at all is either refused by name or decoded, and what is decoded encodes to the same again."""

from functools import cache, partial

import pytest
from google.protobuf.descriptor import FieldDescriptor as Field
from google.protobuf.message_factory import GetMessageClass
from hypothesis import given, settings
from hypothesis import strategies as st

from draftwire.errors import InvalidRequestError
from draftwire.v1 import common_pb2, draft_pb2, generation_pb2, target_pb2
from draftwire.wire import common, draft, generation, target
from tests.support.json_values import json_texts

VOCAB = 262
SMALL = st.integers(0, 4)
SCALARS = {
    Field.CPPTYPE_BOOL: st.booleans(),
    Field.CPPTYPE_ENUM: st.integers(-1, 5),
    Field.CPPTYPE_INT32: SMALL | st.just(-1) | st.integers(-(2**31), 2**31 - 1),
    Field.CPPTYPE_UINT32: SMALL | st.integers(0, 2**32 - 1),
    Field.CPPTYPE_UINT64: SMALL | st.integers(0, 2**64 - 1),
    Field.CPPTYPE_FLOAT: st.floats(0, 1, width=32) | st.floats(width=32),
    Field.CPPTYPE_DOUBLE: st.floats(0, 1) | st.floats(),
    Field.CPPTYPE_STRING: st.text(max_size=8) | json_texts,
}


@st.composite
def trees(draw):
    """With lists of lengths that fit each other, which would hardly ever come by chance."""
    counts = draw(st.lists(SMALL, max_size=3))
    sizes = dict.fromkeys(["sequences", "bases"], len(counts))
    sizes |= dict.fromkeys(["tokens", "parents", "chances"], sum(counts))
    fields = common_pb2.Trees.DESCRIPTOR.fields_by_name
    lists = {name: draw(st.lists(values(fields[name]), min_size=size, max_size=size)) for name, size in sizes.items()}
    return common_pb2.Trees(counts=counts, **lists)


def values(field):
    if field.message_type is common_pb2.Trees.DESCRIPTOR:
        return trees() | messages(field.message_type)
    if field.message_type:
        return messages(field.message_type)
    return st.binary(max_size=8) if field.type == Field.TYPE_BYTES else SCALARS[field.cpp_type]


@cache
def messages(descriptor):
    """From the contract itself, so that a new field is covered at once."""
    fields = {}
    for field in descriptor.fields:
        if field.message_type and field.message_type.GetOptions().map_entry:
            fields[field.name] = st.dictionaries(*map(values, field.message_type.fields), max_size=3)
        else:
            fields[field.name] = st.lists(values(field), max_size=4) if field.is_repeated else values(field)
    return st.fixed_dictionaries({}, optional=fields).map(lambda given: GetMessageClass(descriptor)(**given))


def nothing(value):
    pass


def check_propose_request(request):
    for _, states in request.hidden_states:
        states.validate(1, 1)
    common.require_content(draft.encode_request(request))


def check_verify_request(request):
    common.require_content(target.encode_request(request))
    request.proposals.trees.faults(VOCAB, 9)


def check_verify_reply(reply):
    for states in reply.hidden_states.values():
        states.validate(1, 1)


def encode_verify_reply(reply):
    whole = target_pb2.VerifyResponse()
    for part in target.encode_reply(reply):
        whole.MergeFrom(part)
    return whole


# The message, its decoder, the check that a service makes next, and its encoder.
CODECS = [
    (common_pb2.Opening, common.decode_opening, lambda it: it.validate(VOCAB), common.encode_opening),
    (common_pb2.HiddenStateIndices, common.decode_indices, lambda it: it.validate(4), common.encode_indices),
    (common_pb2.HiddenStates, common.decode_states, lambda it: it.validate(1, 1), partial(common.encode_states, 0)),
    (draft_pb2.ProposeRequest, draft.decode_request, check_propose_request, draft.encode_request),
    (draft_pb2.ProposeResponse, draft.decode_reply, lambda it: it.proposals.trees.faults(VOCAB, 9), draft.encode_reply),
    (draft_pb2.DraftInfoResponse, draft.decode_info, lambda it: it.hidden_state_indices.validate(4), draft.encode_info),
    (target_pb2.TargetInfoResponse, target.decode_info, nothing, target.encode_info),
    (target_pb2.VerifyRequest, target.decode_request, check_verify_request, target.encode_request),
    (target_pb2.VerifyResponse, target.decode_reply, check_verify_reply, encode_verify_reply),
    (generation_pb2.GenerateRequest, generation.decode_request, generation.encode_request, generation.encode_request),
    (generation_pb2.GenerateResponse, generation.decode_chunk, nothing, generation.encode_chunk),
]


@pytest.mark.parametrize(("kind", "decode", "check", "encode"), CODECS, ids=[codec[0].__name__ for codec in CODECS])
@settings(max_examples=120)
@given(data=st.data())
def test_a_message_is_refused_or_survives_a_round_trip(kind, decode, check, encode, data):
    message = data.draw(messages(kind.DESCRIPTOR))
    try:
        check(value := decode(message))
    except InvalidRequestError as error:
        assert str(error)
        return
    once, twice = encode(value), encode(decode(encode(value)))
    assert once.SerializeToString(deterministic=True) == twice.SerializeToString(deterministic=True)
