"""Thinking and calls in each form: written by a template, read back, and forced."""

import json
import sys
from dataclasses import replace
from functools import cache

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from draftwire.chat.forms import CALL_FORMS, REASONING_FORMS, THINK, Parsers
from draftwire.engine.sampling.grammar import Grammars
from draftwire.errors import ConfigError, InvalidRequestError
from draftwire.generation import Chat, Request, Tool, calls_of, text_of
from draftwire.info import ModelInfo, TokenizerBundle
from orchestrator.api.chats import call_message
from orchestrator.choice import Round
from orchestrator.openings import open_choices
from orchestrator.text.parsing.markers import Markers
from orchestrator.text.parsing.parser import Parser, Syntax, joined
from orchestrator.text.vocabulary import Vocabulary
from tests.support.models import EOS
from tests.support.scripted_model import byte_tokenizer
from tests.support.templates import MARKERS, TEMPLATES

PROPERTIES = {
    "code": {"type": "string"},
    "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
    "count": {"$ref": "#/$defs/count"},
    "items": {"type": "array"},
    "exact": {"type": "boolean"},
}
SCHEMA = {"type": "object", "properties": PROPERTIES, "required": ["code"], "$defs": {"count": {"type": "integer"}}}
TOOLS = [Tool("save", "Saves.", SCHEMA), Tool("save_all")]
ARGUMENTS = {
    "code": "007",
    "note": " é \"a\" 'b' \\d\n</tool_call></parameter></arg_value>x\n",
    "count": 3,
    "items": [1.5, {"a": None}],
    "exact": False,
}
USER = {"role": "user", "content": "Hi"}
EVERY_FORM = list({form: name for name, row in CALL_FORMS.items() for form in row}.items())


@cache
def grammars(special):
    tokenizer = byte_tokenizer(markers=MARKERS if special else ())
    bundle = TokenizerBundle(tokenizer.to_str(), {}, {}, (EOS,), {}, None)
    return bundle, Grammars(bundle, tokenizer.get_vocab_size())


def choice_for(chat, vocabulary, **sampling):
    model = ModelInfo(vocab_size=vocabulary.tokenizer.get_vocab_size(), max_model_len=9999)
    return open_choices([Request(chat, sampling)], "", vocabulary, model)[0]


def written(vocabulary, calls):
    """The tokens of a turn with a thought and these calls."""
    calls = [call_message("call_0123", name, json.dumps(arguments)) for name, arguments in calls]
    turn = {"role": "assistant", "content": "", "reasoning": "Let me see.", "tool_calls": calls}
    prompt = vocabulary.encode(Chat([USER], tools=TOOLS), 9999)
    return vocabulary.encode(Chat([USER, turn], {"add_generation_prompt": False}, TOOLS), 9999)[len(prompt) :]


def follows(choice, special, tokens):
    grammar = grammars(special)[1].build(choice.opening().sampling, choice.opening().frame)
    for token in tokens:
        if not grammar.allowed()[token]:
            return False
        grammar.commit(token)
    return True


def parse(text, syntax, size=1):
    parser = Parser(syntax, Markers())
    parts = [part for start in range(0, len(text), size) for part in parser.push(text[start : start + size])]
    return [replace(part, call_id="") for part in joined(parts + parser.push("", last=True))]


def read(text, parser="hermes", **fields):
    parts = parse(text, Syntax(**{"reasoning": THINK, "forms": CALL_FORMS[parser], "tools": TOOLS, **fields}))
    return text_of(parts, "reasoning"), text_of(parts, "content"), [(c.name, c.arguments) for c in calls_of(parts)]


@pytest.mark.parametrize("special", [False, True])
@pytest.mark.parametrize("family", TEMPLATES)
def test_what_a_template_writes_is_read_back_with_its_types(family, special):
    vocabulary, calls = Vocabulary(grammars(special)[0], TEMPLATES[family]), [("save", ARGUMENTS), ("save_all", {})]
    choice = choice_for(Chat([USER], tools=TOOLS), vocabulary)
    chunks = [choice.commit([Round((token,), 0, 0)])[0] for token in written(vocabulary, calls)]
    parts = [part for chunk in chunks for part in chunk.parts]
    assert (text_of(parts, "reasoning"), text_of(parts, "content")) == ("Let me see.", "")
    assert [(call.name, json.loads(call.arguments)) for call in calls_of(parts)] == calls
    assert sum(part.kind == "arguments" for part in parts) > len(ARGUMENTS["note"]) / 2  # as they are written


@pytest.mark.parametrize("special", [False, True])
@pytest.mark.parametrize("family", [family for family in TEMPLATES if "joining" not in family])
def test_a_forced_call_is_in_the_templates_own_form_and_fits_the_schema(family, special):
    vocabulary = Vocabulary(grammars(special)[0], TEMPLATES[family])
    choice = choice_for(Chat([USER], tools=TOOLS, tool_choice="required", allowed_tools=["save"]), vocabulary)

    def allows(name, **arguments):
        text = vocabulary.decode(written(vocabulary, [(name, arguments)]))
        return follows(choice, special, vocabulary.tokenizer.encode(text.replace("'", '"')).ids)

    assert allows("save", code="a <b>", count=3) and allows("save", code="")
    assert not (allows("save", count=3) or allows("save", code="a", count=0.5) or allows("save_all"))


@pytest.mark.parametrize("special", [False, True])
@pytest.mark.parametrize("family", ["hermes", "llama 3", "qwen xml", "pythonic", "gpt-oss"])
def test_with_a_schema_and_tools_the_model_may_think_and_then_call_or_answer(family, special):
    vocabulary = Vocabulary(grammars(special)[0], TEMPLATES[family])
    schema = {"properties": {"nation": {"const": 1}}, "additionalProperties": False, "type": "object"}
    choice = choice_for(Chat([USER], tools=TOOLS), vocabulary, json_schema=json.dumps(schema))
    header = "<|channel|>final<|message|>" if family == "gpt-oss" else ""
    thought = vocabulary.decode(written(vocabulary, [])).removesuffix("<|eos|>")

    def allows(text):
        return follows(choice, special, [*vocabulary.tokenizer.encode(text).ids, EOS])

    assert follows(choice, special, written(vocabulary, [("save_all", {})]))
    assert allows(header + '{"nation": 1}') and allows(thought + header + '{"nation": 1}')
    assert not (allows(thought + header + '{"nation": 2}') or allows(thought) or allows("Hello"))


@pytest.mark.parametrize(("form", "name"), EVERY_FORM, ids=[name for _, name in EVERY_FORM])
@settings(max_examples=8)
@given(data=st.data())
def test_a_call_that_is_cut_or_damaged_reads_the_same_streamed_and_whole(form, name, data):
    text = form.write([("save", ARGUMENTS)])
    syntax = Syntax(REASONING_FORMS["openai_gptoss" if name == "openai" else "qwen3"][0], "possible", [form], TOOLS)
    assert [json.loads(call.arguments) for call in calls_of(parse(text, syntax))] == [ARGUMENTS]
    start, end = (data.draw(st.integers(0, len(text))) for _ in range(2))
    damaged = text[:start] + data.draw(st.sampled_from(["", "<think>", "</think>", '"', "\\u12", " "])) + text[end:]
    assert parse(damaged, syntax) == parse(damaged, syntax, 7) == parse(damaged, syntax, 9999)
    whole, cut = (text_of(parse(each, syntax), "arguments") for each in (text, text[:start]))
    assert whole.startswith(cut[:-6])  # all but a word or a number that was cut in two


CALL = '<tool_call>{"name": "save_all", "arguments": {}}</tool_call>'
CALLED = [("save_all", "{}")]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (f"<think>maybe{CALL}</think>No need.", (f"maybe{CALL}", "No need.", [])),
        (f"<think>I use <tool_call>.</think>\n\n{CALL}", ("I use <tool_call>.", "", CALLED)),
        (f"I use <tool_call> so:\n{CALL}\n", ("", "I use <tool_call> so:", CALLED)),
        ("\n<think>\na\n\nb\n</think>\n\n  c\n", ("a\n\nb", "  c\n", [])),
        (" a <think>b</think>", ("", " a <think>b</think>", [])),
        ("<think>cut </thi", ("cut </thi", "", [])),
        ('<tool_call>{"name": "other", "arguments": {}}', ("", '<tool_call>{"name": "other", "arguments": {}}', [])),
        ('{"name": "save"}', ("", '{"name": "save"}', [])),
        ('<tool_call>{"arguments": {"code": 7}, "name": "save"}', ("", "", [("save", '{"code": "7"}')])),
        ('<tool_call>{"name": "save", "arguments": {"count": "007"}}', ("", "", [("save", '{"count": 7}')])),
        ('<tool_call>{"name": "save", "arguments": "{\\"a\\": 1}"}', ("", "", [("save", '{"a": 1}')])),
        ('<tool_call>{"name": "save", "arguments": {"code": "a\nb', ("", "", [("save", '{"code": "a\\nb')])),
    ],
)
def test_what_is_reasoning_what_is_content_and_what_is_a_call(text, expected):
    assert read(text) == expected


def test_channels_give_reasoning_content_and_calls():
    form, turn = REASONING_FORMS["openai_gptoss"][0], "<|end|><|start|>assistant"
    start = f"<|channel|>analysis<|message|>Hm.{turn}"
    assert read(f"{start}<|channel|>final<|message|>Go to bed.", "openai", reasoning=form) == ("Hm.", "Go to bed.", [])
    call = " to=functions.save_all<|channel|>commentary json<|message|>{}"
    text = f"{start}<|channel|>commentary<|message|>Saving.{turn}{call}"
    assert read(text, "openai", reasoning=form) == ("Hm.", "Saving.", CALLED)


@pytest.mark.parametrize(("value", "expected"), [("null", None), ("None", None), ("nul", "nul"), ("12", "12")])
def test_an_optional_string_without_quotes(value, expected):
    text = f"<tool_call>save<arg_key>note</arg_key><arg_value>{value}</arg_value></tool_call>"
    assert json.loads(read(text, "glm45")[2][0][1]) == {"note": expected}


def test_a_model_that_spells_out_a_special_token_has_not_written_it():
    choice = choice_for(Chat([USER], tools=TOOLS), Vocabulary(grammars(True)[0], TEMPLATES["hermes"]))
    chunk, _ = choice.commit([Round((*CALL.encode(), EOS), 0, 0)])
    assert (chunk.text, calls_of(chunk.parts)) == (CALL, [])


@pytest.mark.parametrize(
    ("parser", "start", "unit"),
    [
        ("hermes", "", '<tool_call>{"arguments": ['),
        ("hermes", '<tool_call>{"name": "save", "arguments": {"items": ', "["),
        ("hermes", "<tool_call>", " "),
        ("qwen3_coder", "<tool_call><function=save><parameter=code>", "\n"),
        ("qwen3_coder", "<tool_call><function=save><parameter=count>", "</parameter> "),
        ("openai", "", " to=functions.save<|channel|>"),
    ],
)
def test_the_work_is_linear_in_the_output(parser, start, unit):
    def steps(repeats):
        events = []
        sys.setprofile(lambda *event: events.append(None))
        try:
            read(start + unit * repeats, parser)
        finally:
            sys.setprofile(None)
        return len(events)

    assert steps(200) < 5 * steps(50)


def test_vllms_flags_override_the_template():
    vocabulary = Vocabulary(grammars(False)[0], TEMPLATES["hermes"], Parsers("none", "kimi_k2"))
    assert (vocabulary.reasoning_forms, vocabulary.call_forms) == ((), tuple(CALL_FORMS["kimi_k2"]))
    with pytest.raises(ConfigError, match=r"--tool-call-parser must be one of .*hermes.*, not smoke"):
        Parsers(None, "smoke")


def test_a_strict_tool_is_refused_where_its_form_cannot_hold_it():
    tool = Tool("f", parameters={"properties": {"a": {"type": "string", "pattern": "^a$"}}}, strict=True)
    with pytest.raises(InvalidRequestError, match="pattern cannot be enforced"):
        choice_for(Chat([USER], tools=[tool], tool_choice="required"), Vocabulary(grammars(False)[0], TEMPLATES["glm"]))
