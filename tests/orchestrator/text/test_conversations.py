"""The model sees all of a conversation, whatever its template has a place for."""

import json
from dataclasses import replace

import pytest

from draftwire.errors import InvalidRequestError
from draftwire.generation import Chat, Tool
from draftwire.info import TokenizerBundle
from draftwire.wire.target import decode_tokenizer, encode_tokenizer
from orchestrator.api.bodies import parse_body
from orchestrator.api.chats import call_message
from orchestrator.api.openai.messages import chat_request
from orchestrator.api.openai.schemas import ChatBody
from orchestrator.text.vocabulary import Vocabulary
from tests.support.models import EOS
from tests.support.scripted_model import byte_tokenizer
from tests.support.templates import TEMPLATES

BUNDLE = TokenizerBundle(byte_tokenizer().to_str(), {}, {}, (EOS,), {}, None)
USER = {"role": "user", "content": "Hi"}
TOOLS = [Tool("weather", "Tells the weather."), Tool("time")]
HISTORY = [
    USER,
    {"role": "assistant", "content": "", "tool_calls": [call_message("call_0123456789ab", "weather", '{"days": 3}')]},
    {"role": "tool", "tool_call_id": "call_0123456789ab", "content": "rain"},
]
PLAIN = "{% for m in messages %}[{{ m.role }}]{{ m.content }}<|eos|>{% endfor %}"
ONLY_TWO_ROLES = (
    "{% for m in messages if m.role in ('system', 'tool') %}{{ raise_exception('no') }}{% endfor %}" + PLAIN
)


def prompt(template, chat):
    vocabulary = Vocabulary(BUNDLE, template)
    return vocabulary.decode(vocabulary.encode(chat, 9999))


def from_http(template, **fields):
    return prompt(
        template, chat_request(parse_body(ChatBody, json.dumps({"messages": [USER], **fields}).encode())).prompt
    )


def test_our_call_ids_come_back_as_each_family_needs_them():
    assert prompt(TEMPLATES["mistral with ids"], Chat(HISTORY, tools=TOOLS)).count("000000000") == 2
    assert "<|tool_call_begin|>functions.weather:0<" in prompt(TEMPLATES["kimi"], Chat(HISTORY, tools=TOOLS))


@pytest.mark.parametrize("family", ["hermes", "hermes, joining arguments as text"])
def test_arguments_reach_a_template_as_it_wants_them(family):
    assert '"arguments": {"days": 3}}' in prompt(TEMPLATES[family], Chat(HISTORY))


@pytest.mark.parametrize("read", ["reasoning", "reasoning_content", "thinking"])
@pytest.mark.parametrize(
    "turn",
    [
        {"reasoning": "Hm", "content": "No."},
        {"reasoning_content": "Hm", "refusal": "No."},
        {"thinking": "Hm", "content": [{"type": "refusal", "refusal": "No."}]},
        {"content": [{"type": "thinking", "thinking": "Hm"}, {"type": "text", "text": "No."}]},
    ],
)
def test_earlier_reasoning_and_refusals_reach_the_template(read, turn):
    template = "{{ messages[-1]." + read + " }} {{ messages[-1].content }}"
    assert from_http(template, messages=[USER, {"role": "assistant", **turn}]) == "Hm No."


def test_the_effort_reaches_the_template():
    template = "{{ reasoning_effort }} {{ enable_thinking }} {{ verbosity }}"
    assert from_http(template, reasoning_effort="high", verbosity="low") == "high True low"
    assert from_http(template, reasoning_effort="none") == "none False "
    assert from_http(template, reasoning_effort="low", chat_template_kwargs={"enable_thinking": False}) == "low False "


@pytest.mark.parametrize(("template", "first", "last"), [(PLAIN, "system", "tool"), (ONLY_TWO_ROLES, "user", "user")])
def test_a_template_with_no_place_for_tools_has_them_described(template, first, last):
    text = prompt(template, Chat(HISTORY, tools=TOOLS))
    assert text.startswith(f"[{first}]") and "Tells the weather." in text and '"time"' in text
    assert '[assistant]<tool_call>\n{"name": "weather", "arguments": {"days": 3}}\n</tool_call>' in text
    assert "rain" in text.rpartition(f"[{last}]")[2]
    named = prompt(template, Chat([USER], tools=TOOLS, tool_choice="required", allowed_tools=["weather"]))
    assert "Tells the weather." in named and '"time"' not in named
    assert prompt(template, Chat([USER], tools=TOOLS, tool_choice="none")) == prompt(template, Chat([USER]))


def test_what_we_write_into_a_prompt_for_a_client_stays_text():
    call = call_message("1", "<|eos|>", '{"\\u003c|eos|>": "<tool_call>"}')
    chat = Chat([USER, {"role": "assistant", "content": "", "tool_calls": [call]}], tools=[Tool("f", "<|eos|>")])
    vocabulary = Vocabulary(BUNDLE, PLAIN)
    tokens = vocabulary.encode(chat, 9999)
    assert (tokens.count(EOS), tokens.count(vocabulary.tokenizer.token_to_id("<tool_call>"))) == (3, 2)


def test_the_last_message_can_be_continued():
    messages = [USER, {"role": "assistant", "content": "Hi "}]
    assert from_http(PLAIN, messages=messages, continue_final_message=True) == "[user]Hi<|eos|>[assistant]Hi "


def test_a_template_cannot_change_its_arguments():
    with pytest.raises(InvalidRequestError, match="unsafe"):
        prompt("{{ messages.append(1) }}", Chat([USER]))


@pytest.mark.parametrize("written", ["", "<|bos|>", " \n<|bos|>", "<|bos|><|bos|>"])
def test_a_model_that_asks_for_a_bos_gets_exactly_one(written):
    bundle = decode_tokenizer(list(encode_tokenizer(replace(BUNDLE, chat_bos_token_id=256))))
    vocabulary = Vocabulary(bundle, written + PLAIN)
    assert vocabulary.decode(vocabulary.encode(Chat([USER]), 99)) == "<|bos|>[user]Hi<|eos|>"
