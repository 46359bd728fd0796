"""Every message reaches the prompt, and a chat that is too long loses whole turns."""

import re
from itertools import count

import pytest

from draftwire.errors import ContextLengthError, InvalidRequestError
from draftwire.generation import Chat, Request, Tool
from draftwire.info import ModelInfo, TokenizerBundle
from orchestrator.choice import Round
from orchestrator.openings import open_choices
from orchestrator.text.truncation import newest_turns
from orchestrator.text.vocabulary import Vocabulary
from tests.support.models import EOS
from tests.support.scripted_model import byte_tokenizer

BUNDLE = TokenizerBundle(byte_tokenizer().to_str(), {}, {}, (EOS,), {}, None)
ROLES = {"s": "system", "d": "developer", "u": "user", "a": "assistant", "o": "observer"}
SHAPES = "s su dsu usu suasu uaud uu uaau sau suct sucts uCtau uPttau uctuu ucst uacta"
CALLS = "{% for c in m.tool_calls %}({{ c.function.arguments | tojson }}){% endfor %}"


def template(which="true", text="{{ m.content }}", calls=CALLS, refuse="false"):
    return (
        "{% if tools %}{{ tools | tojson }}{% endif %}{% set answered = namespace(turns=0) %}"
        f"{{% for m in messages %}}{{% if {refuse} %}}{{{{ raise_exception('no') }}}}{{% endif %}}"
        f"{{% if {which} %}}[{{{{ m.role }}}}]{text}{calls}{{% endif %}}"
        "{% if m.role in ('user', 'assistant') and not m.tool_calls %}{% set answered.turns = answered.turns + 1 %}"
        "{% endif %}{% endfor %}"
    )


PLAIN = template()
FUSSY = {
    "only a first system message": template("m.role != 'system' or loop.first"),
    "refuses a later one": template(refuse="m.role == 'system' and not loop.first"),
    "only the usual roles": template("m.role in ('system', 'user', 'assistant', 'tool')"),
    "a system message only if the user is last": template("m.role != 'system' or messages[-1].role == 'user'"),
    "needs a user": template(refuse="'user' not in messages | map(attribute='role')"),
    "two roles in turn": template(calls="", refuse="m.role != ['user', 'assistant'][loop.index0 % 2]"),
    "turns that do not count calls": template(
        refuse="m.role in ('user', 'assistant') and not m.tool_calls and (m.role == 'user') == answered.turns % 2"
    ),
    "a result right after its call": template("m.role != 'tool' or loop.previtem.role in ('assistant', 'tool')"),
    "one call a turn": template(calls=CALLS.replace("m.tool_calls", "(m.tool_calls or [])[:1]")),
    "no text beside calls": template(text="{{ '' if m.tool_calls else m.content }}"),
    "needs reasoning": template(refuse="m.role == 'assistant' and m.reasoning_content is undefined"),
    "needs tools": "{% for tool in tools %}{% endfor %}" + PLAIN,
}


def conversation(shape):
    """A letter is a role, or: `c` a call, `C` text and a call, `P` two calls, `t` a result. Marks count from 0."""
    marks, messages, unanswered = (f"<{index}>" for index in count()), [], []
    for letter in shape:
        if letter in ROLES:
            messages.append({"role": ROLES[letter], "content": next(marks)})
        elif letter == "t":
            messages.append({"role": "tool", "content": next(marks), "tool_call_id": unanswered.pop()})
        else:
            text = next(marks) if letter == "C" else ""
            ids = [next(marks) for _ in range(2 if letter == "P" else 1)]
            calls = [{"id": each, "function": {"name": "f", "arguments": {"a": each}}} for each in ids]
            messages.append({"role": "assistant", "content": text, "tool_calls": calls})
            unanswered += ids
    return messages


def prompt(vocabulary, shape, **fields):
    return vocabulary.decode(vocabulary.encode(Chat(conversation(shape), **fields), 9999))


@pytest.mark.parametrize("habit", FUSSY)
def test_each_message_is_in_the_prompt_once(habit):
    vocabulary = Vocabulary(BUNDLE, FUSSY[habit])
    for shape in SHAPES.split():
        expected = sorted(set(re.findall(r"<\d+>", str(conversation(shape)))))
        for tools in ([], [Tool("f", "Described.")]):
            text = prompt(vocabulary, shape, tools=tools)
            assert sorted(re.findall(r"<\d+>", text)) == expected, shape
            assert ("Described." in text) == bool(tools)


@pytest.mark.parametrize(
    ("source", "shape", "expected"),
    [
        (PLAIN, "usouu", "[user]<0>[system]<1>[observer]<2>[user]<3>[user]<4>"),
        (FUSSY["refuses a later one"], "sduasu", "[system]<0>\n\n<1>[user]<2>[assistant]<3>[user]<4>\n\n<5>"),
        (FUSSY["two roles in turn"], "suu", "[user]<0>\n\n<1>\n\n<2>"),
        (FUSSY["only the usual roles"], "uo", "[user]<0>[user]<1>"),
        (
            FUSSY["one call a turn"],
            "uPtt",  # whose results come in the other order
            '[user]<0>[assistant]({"a": "<1>"})[tool]<4>[assistant]({"a": "<2>"})[tool]<3>',
        ),
    ],
)
def test_a_message_moves_only_as_far_as_its_template_needs(source, shape, expected):
    assert prompt(Vocabulary(BUNDLE, source), shape) == expected


def choice_for(prompt, **fields):
    vocabulary, model = Vocabulary(BUNDLE, PLAIN), ModelInfo(vocab_size=400, max_model_len=100)
    return open_choices([Request(prompt, **fields)], "", vocabulary, model)[0]


@pytest.mark.parametrize(
    ("fields", "kept"),
    [
        ({"truncate_prompt_tokens": 999}, [0, 3, 4, 5, 6, 7]),
        ({"truncate_prompt_tokens": 77}, [0, 3, 4, 5, 6, 7]),
        ({"truncate_prompt_tokens": 76}, [0, 7]),
        ({"truncate_prompt_tokens": -1, "max_tokens": 23}, [0, 3, 4, 5, 6, 7]),
        ({"truncate_prompt_tokens": -1, "max_tokens": 24}, [0, 7]),
    ],
)
def test_truncation_keeps_the_system_message_and_whole_turns(fields, kept):
    text = bytes(choice_for(Chat(conversation("suauctau")), **fields).tokens).decode()
    assert text.startswith("[system]") and list(map(int, re.findall(r"<(\d)>", text))) == kept


def test_truncation_that_cannot_keep_a_whole_turn_is_refused():
    with pytest.raises(ContextLengthError, match="last turn are over the 19 tokens"):
        choice_for(Chat(conversation("suau")), truncate_prompt_tokens=19)
    with pytest.raises(InvalidRequestError, match="leave room for max_tokens 32000"):
        choice_for("Hi", truncate_prompt_tokens=-1, max_tokens=32000)


@pytest.mark.parametrize("most", [1, 2, 3, 5, 16, 17, 1000, 1999, 2000, 5000])
def test_truncation_finds_the_most_turns_without_trying_each(most):
    rendered = []

    def encode(chat):
        rendered.append(len(chat.messages))
        return chat.messages

    messages = conversation("u" * 2000)
    assert newest_turns(Chat(messages), most, encode) == messages[-most:]
    assert sum(rendered) < 15 * most


@pytest.mark.parametrize(
    ("max_tokens", "context_full"), [(1, False), (2, False), (3, True), (2**40, True), (None, True)]
)
def test_a_finish_says_whether_the_context_ended_it(max_tokens, context_full):
    finish = choice_for("x" * 98, max_tokens=max_tokens).commit([Round((65, 66, 67), 0, 0)])[0].finish
    assert (finish.reason, finish.context_full) == ("length", context_full)
