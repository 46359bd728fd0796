"""Learning from a file of the user's own conversations."""

import json
import time
from dataclasses import replace

import pytest

from draft_service.options import TrainOptions
from draft_service.training.chat_format import ChatFormat
from draft_service.training.command import train_head
from draft_service.training.conversation_file import read_conversations
from draft_service.training.conversations import Conversations
from draftwire.engine.weights.hub import ModelFiles
from draftwire.engine.weights.tokenizer import load_tokenizer
from draftwire.errors import ConfigError
from draftwire.generation import Chat, Tool
from draftwire.process.reporting import Reporter
from orchestrator.text.vocabulary import Vocabulary
from tests.support.models import EOS, TARGET
from tests.support.templates import template


def chat(question, answer):
    return [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]


def save(tmp_path, chats):
    path = tmp_path / "chats.jsonl"
    path.write_text("".join(json.dumps({"messages": each}) + "\n" for each in chats))
    return path


def requests(tmp_path, chats, longest=64):
    conversations = read_conversations(save(tmp_path, chats))
    return [
        request
        for _, request in Conversations(load_tokenizer(ModelFiles(TARGET)), conversations, longest, 0).numbered(())
    ]


CHATS = [chat(f"What is {n} + {n}?", f"It is {2 * n}.") for n in range(10)]
SHAREGPT = [
    {"conversations": [{"from": "Human", "value": user["content"]}, {"from": "gpt", "value": reply["content"]}]}
    for user, reply in CHATS
]


@pytest.mark.parametrize(
    "saved",
    [
        json.dumps(SHAREGPT, indent=2).encode(),
        "\r\n\r\n".join(map(json.dumps, SHAREGPT)).encode("utf-16"),
        "\n".join(map(json.dumps, [*CHATS, []])).encode("utf-8-sig"),
    ],
    ids=["a ShareGPT array", "UTF-16 with empty rows", "bare lists"],
)
def test_each_form_gives_the_same_messages(tmp_path, saved):
    (tmp_path / "chats").write_bytes(saved)
    assert [each.messages for each in read_conversations(tmp_path / "chats")] == CHATS


WEATHER = {"name": "weather", "description": "Today's.", "parameters": {"type": "object"}}
CALL = {"name": "weather", "arguments": {"city": "Oslo"}}
SHAREGPT_TURNS = [("human", "Rain?"), ("function_call", json.dumps(CALL)), ("observation", "wet"), ("gpt", "Yes.")]
WITH_TOOLS = {
    "ShareGPT": {
        "system": "Be brief.",
        "tools": json.dumps([WEATHER]),
        "conversations": [{"from": role, "value": text} for role, text in SHAREGPT_TURNS],
    },
    "Anthropic": {
        "system": [{"type": "text", "text": "Be brief."}],
        "tools": [{"name": "weather", "description": "Today's.", "input_schema": {"type": "object"}}],
        "messages": [
            {"role": "user", "content": "Rain?"},
            {
                "role": "assistant",
                "content": [{"type": "tool_use", "id": "1", "name": "weather", "input": {"city": "Oslo"}}],
            },
            {
                "role": "user",
                "content": [{"type": "tool_result", "tool_use_id": "1", "content": [{"type": "text", "text": "wet"}]}],
            },
            {"role": "assistant", "content": [{"type": "text", "text": "Yes."}]},
        ],
    },
}


@pytest.mark.parametrize("form", WITH_TOOLS)
def test_the_system_prompt_tools_calls_and_results_are_kept(tmp_path, form):
    (tmp_path / "chats").write_text(json.dumps(WITH_TOOLS[form]))
    (conversation,) = read_conversations(tmp_path / "chats")
    said = [("system", "Be brief."), ("user", "Rain?"), ("assistant", ""), ("tool", "wet"), ("assistant", "Yes.")]
    assert [(message["role"], message["content"]) for message in conversation.messages] == said
    assert [call["function"] for call in conversation.messages[2]["tool_calls"]] == [CALL]
    assert conversation.tools == [{"type": "function", "function": WEATHER}]


ONLY_TURNS = "{% for m in messages if m.role in ('user', 'assistant') %}<|{{ m.role }}|>{{ m.content }}{% endfor %}"


@pytest.mark.parametrize(
    "source", [ONLY_TURNS, template("{{ c.function | tojson }}"), ""], ids=["no tools", "tools", "no template"]
)
def test_all_of_it_reaches_the_text_once_whatever_the_template_has_a_place_for(tmp_path, source):
    (tmp_path / "chats").write_text(json.dumps(WITH_TOOLS["Anthropic"]))
    (conversation,) = read_conversations(tmp_path / "chats")
    bundle = replace(load_tokenizer(ModelFiles(TARGET)), chat_templates={"default": source})
    text = ChatFormat(bundle).render(conversation.messages, conversation.tools)
    assert [text.count(mark) for mark in ("Be brief.", "Today's.", "Rain?", "Oslo", "wet", "Yes.")] == [1] * 6


def test_the_target_reads_the_tokens_that_serving_gives_it(tmp_path):
    (tmp_path / "chats").write_text(json.dumps(WITH_TOOLS["Anthropic"]))
    (conversation,) = read_conversations(tmp_path / "chats")
    bundle = replace(load_tokenizer(ModelFiles(TARGET)), chat_templates={"default": ONLY_TURNS})
    training = ChatFormat(bundle)
    served = Vocabulary(bundle).encode(Chat(conversation.messages, tools=[Tool(**WEATHER)]), context=4096)
    assert list(training.encode(training.render(conversation.messages, conversation.tools))) == served


def test_the_target_answers_only_the_held_out_ones_and_they_are_not_learnt(tmp_path):
    found = requests(tmp_path, CHATS + CHATS)
    asked = [request.turns[0] for request in found if request.held_out]
    read = [request.turns[0] for request in found if not request.held_out]
    assert (len(asked), len(read)) == (2, 8)
    assert all(turn.most for turn in asked) and not any(turn.most for turn in read)
    assert not any(turn.given[: len(question.given)] == question.given for turn in read for question in asked)


def test_a_long_conversation_is_read_whole_in_pieces(tmp_path):
    chats = [chat(name, " ".join(map(str, range(100)))) for name in "ab"]
    (whole,) = (request.turns[0].given for request in requests(tmp_path, chats, 1000) if not request.held_out)
    pieces = [request.turns[0].given for request in requests(tmp_path, chats, 32) if not request.held_out]
    assert max(map(len, pieces)) == 32
    assert [token for piece in pieces for token in piece[1:]] == list(whole[1:])


def test_a_special_tokens_spelling_in_a_message_stays_text(tmp_path):
    spelling = load_tokenizer(ModelFiles(TARGET)).special_tokens["eos_token"]
    found = requests(tmp_path, [chat(f"{name} {spelling}", spelling) for name in "ab"], 200)
    assert [request.turns[0].given.count(EOS) for request in found] == [1, 2]


def test_a_head_learns_from_them(tmp_path):
    options = TrainOptions(
        TARGET,
        str(tmp_path / "head"),
        "mtp",
        conversations=str(save(tmp_path, CHATS)),
        max_epochs=1,
        max_model_len=48,
        device="cpu",
        threads=1,
    )
    assert train_head(options, Reporter(), time.monotonic()).chains > 0
    rows = sum(len(request.turns[0].given) - 1 for request in requests(tmp_path, CHATS) if not request.held_out)
    assert json.loads((tmp_path / "head/training.json").read_text())["tokens"] == rows


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"messages": []}\n{"text": "b"}', "line 2: expected"),
        ('{"messages": []}\n\n{"messages": [}', "line 3: this is not JSON"),
        ('[{"messages": [{"role": "user", "content": 1}]}]', "line 1, item 1: a message's content must be text"),
        ('[{"role": "asistant", "content": "a"}]', "line 1: the role 'asistant' is not one of"),
        ('[{"role": "user", "content": [{"type": "document"}]}]', "a part of the type 'document'"),
        ('[{"from": "function_call", "value": "oops"}]', "is not well formed"),
        ('{"messages": [], "tools": "oops"}', "its tools are not JSON"),
        (json.dumps(CHATS[0]), "at least two different"),
        (json.dumps(chat("a", "cut \ud83d")), "line 1: it has a lone surrogate"),
    ],
)
def test_a_bad_file_is_refused_before_a_folder_is_made(tmp_path, text, cause):
    (tmp_path / "chats").write_text(text)
    options = TrainOptions(TARGET, str(tmp_path / "head"), conversations=str(tmp_path / "chats"), device="cpu")
    with pytest.raises(ConfigError, match=cause):
        train_head(options, Reporter(), time.monotonic())
    assert not (tmp_path / "head").exists()
