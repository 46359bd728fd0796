"""With automatic tools the model says what it likes, but a call that it opens fits a strict tool's schema."""

import json
from functools import cache

import pytest

from draftwire.chat.forms import CALL_FORMS, Parsers
from draftwire.engine.sampling.grammar import Grammars
from draftwire.errors import InvalidRequestError
from draftwire.generation import Chat, Request, Tool, calls_of
from draftwire.info import ModelInfo, TokenizerBundle
from orchestrator.choice import Round
from orchestrator.openings import open_choices
from orchestrator.text.vocabulary import Vocabulary
from tests.support.models import EOS
from tests.support.scripted_model import byte_tokenizer, cue, make_scripted_model
from tests.support.templates import MARKERS, TEMPLATES, THINKING_OPENED

SCHEMA = {"properties": {"days": {"type": "integer"}}, "required": ["days"], "additionalProperties": False}
TOOLS = [Tool("wait", parameters=SCHEMA, strict=True), Tool("wait_long")]
GOOD, BAD = ("wait", {"days": 3}), ("wait", {"days": 0.5})


@cache
def tokenizer_for(markers):
    tokenizer = byte_tokenizer(markers=MARKERS if markers == "special" else (), cues=MARKERS * (markers == "added"))
    bundle = TokenizerBundle(tokenizer.to_str(), {}, {}, (EOS,), {}, None)
    return bundle, Grammars(bundle, tokenizer.get_vocab_size())


class Reply:
    def __init__(self, markers, template=TEMPLATES["hermes"], parser=None, tools=TOOLS):
        bundle, self._grammars = tokenizer_for(markers)
        self._vocabulary = vocabulary = Vocabulary(bundle, template, Parsers(None, parser))
        model = ModelInfo(vocab_size=vocabulary.tokenizer.get_vocab_size(), max_model_len=9999)
        request = Request(Chat([{"role": "user", "content": "Hi"}], tools=tools))
        self.choice = open_choices([request], "", vocabulary, model)[0]

    def may_be(self, text):
        opening = self.choice.opening()
        grammar = self._grammars.build(opening.sampling, opening.frame)
        tokens = self._vocabulary.tokenizer.encode(text).ids if isinstance(text, str) else text
        for token in tokens:
            if not grammar.allowed()[token]:
                return False
            grammar.commit(token)
        return grammar.allowed()[EOS]


@pytest.mark.parametrize("markers", ["text", "special"])
@pytest.mark.parametrize("parser", {tuple(row): name for name, row in CALL_FORMS.items()}.values())
def test_in_each_form_text_is_free_and_a_call_is_held(parser, markers):
    channels = parser == "openai"
    reply = Reply(markers, TEMPLATES["gpt-oss" if channels else "hermes"], parser)
    thought = "<think>\nHm.\n</think>\n\n"
    if channels:
        thought = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
    header = "<|channel|>final<|message|>" * channels
    for text in ("No <b>need</b>, 語.", '{"name": "Ann"}', "[1, 2]", ""):
        assert reply.may_be(header + text) and reply.may_be(thought + header + text)
    for form in CALL_FORMS[parser]:
        for before in ("", thought) if form.bare or channels else ("", thought, "Let me see. <\n"):
            assert reply.may_be(before + form.write([GOOD]))
            assert not reply.may_be(before + form.write([BAD]))
        assert reply.may_be(form.write([("wait_long", {})]))
        assert reply.may_be(form.write([GOOD, GOOD])) == (form.between is not None)
        assert not reply.may_be(form.write([GOOD, BAD]))


@pytest.mark.parametrize("markers", ["text", "special"])
def test_what_the_model_only_thinks_is_not_held(markers):
    assert Reply(markers).may_be("\n<think>I could use <tool_call> here.</think>No.")
    assert Reply(markers, THINKING_OPENED).may_be("I could use <tool_call> here.</think>No.")


def test_a_message_on_a_channel_may_speak_of_a_call():
    assert Reply("special", TEMPLATES["gpt-oss"]).may_be("<|channel|>final<|message|>Write to=functions.f there.")


def test_a_marker_that_is_spelled_out_is_held_where_the_parser_would_read_it():
    spelled = list(CALL_FORMS["hermes"][0].write([BAD]).encode())
    assert Reply("special").may_be(spelled) and not Reply("added").may_be(spelled)


def test_a_bare_object_gets_no_bad_call_through_by_the_order_of_its_keys():
    reply = Reply("special", TEMPLATES["llama 3"])
    assert reply.may_be('{"type": "function", "name": "wait", "parameters": {"days": 3}}')
    assert not reply.may_be('{"type": "function", "name": "wait", "parameters": {}}')
    chunk, _ = reply.choice.commit([Round((*b'{"parameters": {}, "name": "wait"}', EOS), 0, 0)])
    assert chunk.text and not calls_of(chunk.parts)


@pytest.mark.parametrize(
    ("family", "schema", "cause"),
    [
        ("hermes", {"properties": {"a": {"type": "array", "uniqueItems": True}}}, "uniqueItems"),
        ("qwen xml", {"properties": {"a": {"type": "string", "not": {"const": "b"}}}}, "not"),
        ("qwen xml", {"properties": {"a": {}}, "minProperties": 1}, "minProperties"),
    ],
)
def test_a_strict_tool_that_cannot_be_held_is_refused_by_name(family, schema, cause):
    with pytest.raises(InvalidRequestError, match=f"{cause} cannot be enforced|cannot be enforced: .*{cause}"):
        Reply("special", TEMPLATES[family], tools=[Tool("f", parameters=schema, strict=True)]).may_be("")


def test_a_tool_that_is_not_strict_takes_any_json_beside_one_that_is():
    reply = Reply("special", tools=[TOOLS[0], Tool("other", parameters={"properties": {"a": {"type": "colour"}}})])
    assert reply.may_be(CALL_FORMS["hermes"][0].write([("other", {"b": [1]})]))


def test_the_target_holds_a_call_that_the_model_would_get_wrong(cluster, tmp_path):
    start = '\n{"name": "wait", "arguments": {"days": '
    model = make_scripted_model(tmp_path, {"go": ["Wait.", "<tool_call>", start, "0.5}}\n", "</tool_call>"]})
    client = cluster.client(cluster.target(model, private=True), chat_template=TEMPLATES["hermes"])

    def arguments(strict):
        tool = Tool("wait", parameters={**SCHEMA, "properties": {"days": {"const": 3}}}, strict=strict)
        result = client.complete(Chat([{"role": "user", "content": cue("go")}], tools=[tool]), temperature=0)
        assert result.text == "Wait."
        return json.loads(result.calls[0].arguments)

    assert (arguments(strict=False), arguments(strict=True)) == ({"days": 0.5}, {"days": 3})


def test_without_a_strict_tool_there_is_no_grammar():
    assert Reply("special", tools=TOOLS[1:]).choice.opening().frame is None
