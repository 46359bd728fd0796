"""Whole replies of the families whose forms have headers or a notation of their own: detected, read and forced."""

import json
import re
from functools import cache

import pytest

from draftwire.chat.forms import CALL_FORMS
from draftwire.engine.sampling.grammar import Grammars
from draftwire.errors import InvalidRequestError
from draftwire.generation import Chat, Tool, calls_of, text_of
from draftwire.info import TokenizerBundle
from orchestrator.api.chats import call_message
from orchestrator.choice import Round
from orchestrator.text.vocabulary import Vocabulary
from tests.orchestrator.text.test_forms import USER, choice_for, read
from tests.support.models import EOS
from tests.support.scripted_model import byte_tokenizer

M3 = "]<]minimax[>["
# The end of the prompt, then a reply's thought, its text, and its call of save(code="7", count=3).
REPLIES = {
    "gemma4": (
        "<|turn>model\n",
        "<|channel>thought\nHm.\n<channel|>",
        "Go to it.",
        '<|tool_call>call:save{code:<|"|>7<|"|>,count:3}<tool_call|>',
    ),
    "minimax_m3": (
        "",
        "<mm:think>Hm.</mm:think>",
        "Go to it.",
        '@<tool_call>\n@<invoke name="save">@<code>7@</code>@<count>3@</count>@</invoke>\n@</tool_call>'.replace(
            "@", M3
        ),
    ),
    "muse_glimmer": (
        "<|start|>assistant",
        " to=self<|message|>Hm.<|eom|><|start|>assistant",
        " to=user<|message|>Go to it.",
        ' to=save<|message|><atem:function_calls>\n<atem:invoke name="save">\n'
        '<atem:parameter name="code">7</atem:parameter>\n<atem:parameter name="count">3</atem:parameter>\n'
        "</atem:invoke>\n</atem:function_calls>",
    ),
    "solar_open": (
        "<|begin|>assistant",
        "<|think|>Hm.<|end|><|begin|>assistant",
        "<|content|>Go to it.<|end|>",
        '<|tool_calls|><|tool_call:begin|>call_0<|tool_call:name|>save<|tool_call:args|>{"code": "7", "count": 3}'
        "<|tool_call:end|>",
    ),
    "inkling": (
        "<|end_message|>",
        "<|message_model|><|content_thinking|>Hm.<|end_message|>",
        "<|message_model|><|content_text|>Go to it.<|end_message|>",
        '<|message_model|>save<|content_invoke_tool_json|>{"name":"save","args":{"code":"7","count":3}}<|end_message|>',
    ),
    "kimi_k3": (
        "<|open|>think<|sep|>",
        "Hm.<|close|>think<|sep|><|open|>response<|sep|>",
        "Go to it.<|close|>response<|sep|><|close|>message<|sep|>",
        '<|close|>response<|sep|><|open|>tools<|sep|><|open|>call tool="save" index="1"<|sep|>'
        '<|open|>argument key="code" type="string"<|sep|>7<|close|>argument<|sep|>'
        '<|open|>argument key="count" type="number"<|sep|>3<|close|>argument<|sep|>'
        "<|close|>call<|sep|><|close|>tools<|sep|><|close|>message<|sep|>",
    ),
    "minicpm5": (
        "<think>\n",
        "Hm.\n</think>\n\n",
        "Go to it.",
        '<function name="save"><param name="code"><![CDATA[7]]></param><param name="count">3</param></function>',
    ),
    "k2_horizon": (
        "<ifm|think_fast>\n",
        "Hm.</ifm|think_fast>",
        "Go to it.",
        "<ifm|tool_calls>\n<ifm|tool_call>save\n<ifm|arg_key>code</ifm|arg_key>\n<ifm|arg_value>7</ifm|arg_value>\n"
        "<ifm|arg_key>count</ifm|arg_key>\n<ifm|arg_value>3</ifm|arg_value>\n</ifm|tool_call>\n</ifm|tool_calls>",
    ),
    "functionary_v32": (">>>all\nHi>>>", "", "all\nGo to it.", 'save\n{"code": "7", "count": 3}'),
}
SCHEMA = {"properties": {"code": {"type": "string"}, "count": {"type": "integer"}}, "required": ["code"]}


@cache
def tokenizer():
    markers = re.findall(r'<\|[\w:"]+\|?>|<\w+\|>|</?mm:think>', "".join(map("".join, REPLIES.values())))
    tokens = byte_tokenizer(markers=[M3, *sorted(set(markers))])
    bundle = TokenizerBundle(tokens.to_str(), {}, {}, (EOS,), {}, None)
    return bundle, Grammars(bundle, tokens.get_vocab_size())


@cache
def vocabulary_of(family):
    """Its template has the reply in a comment, which is all that detection has to go by."""
    ending, *reply = REPLIES[family]
    source = "{# " + "".join(reply) + " #}{{ tools }}{{ messages }}{{ " + repr(ending) + " }}"
    return Vocabulary(tokenizer()[0], source)


def parts_of(family, text, **fields):
    vocabulary = vocabulary_of(family)
    choice = choice_for(Chat([USER], **fields), vocabulary)
    tokens = [*vocabulary.tokenizer.encode(text).ids, EOS]
    parts = [part for token in tokens for part in choice.commit([Round((token,), 0, 0)])[0].parts]
    calls = [(call.name, json.loads(call.arguments)) for call in calls_of(parts)]
    return text_of(parts, "reasoning"), text_of(parts, "content"), calls


def allows(family, text, **fields):
    vocabulary = vocabulary_of(family)
    opening = choice_for(Chat([USER], **fields), vocabulary).opening()
    grammar = tokenizer()[1].build(opening.sampling, opening.frame)
    for token in vocabulary.tokenizer.encode(text).ids:
        if not grammar.allowed()[token]:
            return False
        grammar.commit(token)
    return grammar.allowed()[EOS]


@pytest.mark.parametrize("family", REPLIES)
def test_a_reply_is_read_without_its_headers(family):
    _, thought, text, call = REPLIES[family]
    reasoning, tools = "Hm." if thought else "", [Tool("save", parameters=SCHEMA)]
    assert parts_of(family, thought + text) == parts_of(family, thought + text, tools=tools)
    assert parts_of(family, thought + text) == (reasoning, "Go to it.", [])
    assert parts_of(family, thought + call, tools=tools) == (reasoning, "", [("save", {"code": "7", "count": 3})])


@pytest.mark.parametrize("family", REPLIES)
@pytest.mark.parametrize("choice", ["auto", "required"])
def test_a_call_is_held_to_its_schema_after_free_thinking(family, choice):
    _, thought, text, call = REPLIES[family]
    fields = {"tools": [Tool("save", parameters=SCHEMA, strict=True)], "tool_choice": choice}
    assert allows(family, thought + call, **fields)
    assert not allows(family, thought + re.sub(r"\b3\b", "0.5", call), **fields)
    assert allows(family, thought + text, **fields) == (choice == "auto")


def test_forced_calls_are_read_across_their_separator():
    call, tools = REPLIES["functionary_v32"][-1], [Tool("save", parameters=SCHEMA)]
    assert len(parts_of("functionary_v32", f"{call}>>>{call}", tools=tools, tool_choice="required")[2]) == 2


@pytest.mark.parametrize(
    ("family", "text"), [("minimax_m3", "</mm:think>Yes."), ("gemma4", "Yes.<|channel>thought\n<channel|><channel|>")]
)
def test_an_empty_thought_leaves_nothing_in_the_answer(family, text):
    assert parts_of(family, text) == ("", "Yes.", [])


def variant(kind, value):
    return {"type": "object", "properties": {"kind": {"const": kind}, "value": {"type": value}}, "required": ["kind"]}


TREE = {
    "properties": {
        "age": {"type": "integer", "minimum": 1},
        "by:name": {"type": "object", "additionalProperties": {"type": "string"}},
        "children": {"type": "array", "items": {"$ref": "#"}, "maxItems": 2},
        "data": {"anyOf": [variant("flag", "boolean"), variant("text", "string"), {"type": "null"}]},
        "sizes": {"type": "array", "items": {"enum": ["S", "007"]}, "minItems": 1},
    },
    "type": "object",
    "required": ["age"],
}
FITTING = [
    {"age": 1, "by:name": {"a b": "12", "c": ""}, "children": [], "data": None, "sizes": ["007", "S"]},
    {"age": 9, "by:name": {}, "children": [{"age": 2, "data": {"kind": "flag", "value": True}}, {"age": 3}]},
]
UNFITTING = [
    {"age": 0},
    {"age": 1, "children": [{}]},
    {"age": 1, "children": [{"age": 1}] * 3},
    {"age": 1, "data": {"kind": "flag", "value": "no"}},
    {"age": 1, "sizes": []},
    {"age": 1, "sizes": ["M"]},
]


@pytest.mark.parametrize("family", ["gemma4", "minimax_m3"])
def test_a_notation_is_typed_and_held_at_every_depth(family):
    fields = {"tools": [Tool("f", parameters=TREE, strict=True)], "tool_choice": "required"}
    for arguments in FITTING + UNFITTING:
        text = CALL_FORMS[family][0].write([("f", arguments)])
        assert allows(family, text, **fields) == (arguments in FITTING), arguments
        if arguments in FITTING:
            assert parts_of(family, text, **fields)[2] == [("f", arguments)]


def test_what_a_notation_cannot_hold_is_refused_only_for_a_strict_tool():
    schema = {"properties": {"a": {"type": "array", "items": {"type": "string", "pattern": "^a$"}}}}
    text = CALL_FORMS["gemma4"][0].write([("f", {"a": ["b"]})])
    assert allows("gemma4", text, tools=[Tool("f", parameters=schema)], tool_choice="required")
    with pytest.raises(InvalidRequestError, match="pattern cannot be enforced"):
        allows("gemma4", text, tools=[Tool("f", parameters=schema, strict=True)])


def test_gemma_may_quote_a_key_or_a_string_in_other_ways():
    text = """<|tool_call>call:save{"code": 'a', <|"|>count<|"|>:<|"|>3<|"|>, note:None}<tool_call|>"""
    assert read(text, "gemma4")[2] == [("save", '{"code": "a", "count": 3, "note": null}')]


def test_a_value_that_nests_without_end_is_a_partial_call():
    [(name, arguments)] = read("<|tool_call>call:save{items:" + "[" * 2000, "gemma4")[2]
    assert name == "save" and arguments.startswith('{"items": [[[')


def test_text_that_a_template_would_put_after_a_result_does_not_end_the_prompt():
    source = (
        "{% for m in messages if m.role != 'tool' %}{{ m.tool_calls }}"
        "{% if m.tool_calls %}{{ messages | selectattr('role', 'eq', 'tool') | map(attribute='content') | join }}"
        "{% endif %}{{ m.content }}{% endfor %}"
    )
    vocabulary = Vocabulary(tokenizer()[0], source)
    turn = {"role": "assistant", "content": "Saving.", "tool_calls": [call_message("a", "save", "{}")]}
    result = {"role": "tool", "tool_call_id": "a", "content": "Saved."}
    prompt = vocabulary.decode(vocabulary.encode(Chat([USER, turn, result]), 9999))
    assert "Saving." in prompt and prompt.endswith("Saved.")
