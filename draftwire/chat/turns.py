"""Rearranging a chat's turns where its template would drop one or refuse it.

Each repair comes with small conversations, and is used for a template that loses a message of one of them. Every
repair leaves alone a chat that does not have its shape, and keeps each message near its place, so that a growing
chat keeps its cached prefix.
"""

from collections.abc import Callable, Sequence
from itertools import groupby, pairwise, takewhile
from typing import Any

from draftwire.errors import DraftwireError, require

Message = dict[str, Any]
Repair = Callable[[list[Message]], list[Message]]

REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")  # templates differ in which they read
_USUAL_ROLES = ("system", "user", "assistant", "tool")


class TurnFitter:
    def __init__(self, render: Callable[[list[Message]], str], expected: str = "") -> None:
        """`render` applies the template, or raises a `DraftwireError`. It should write `expected` in every prompt."""
        self._render = render
        self._expected = expected
        self._repairs: list[Repair] = []
        if self._shows("user assistant user"):  # no repair helps a template that takes no history at all
            self._repairs = [repair for repair, shapes in _REPAIRS if not all(map(self._shows, shapes))]

    def fit(self, messages: Sequence[Message]) -> list[Message]:
        require(all(message.get("role") for message in messages), "every message needs a role")
        roles = {"developer": "system"} | dict.fromkeys(self._dropped_roles(messages), "user")
        turns = [message | {"role": roles.get(message["role"], message["role"])} for message in messages]
        for repair in self._repairs:
            turns = repair(turns)
        return turns

    def _shows(self, shape: str) -> bool:
        messages, marks = _probe(shape)
        try:
            text = self._render(messages)
        except DraftwireError:
            return False
        # Gemma 4's template puts the text beside a call after the result, and then ends the turn for the model.
        if shape.endswith("text+call tool") and text.rfind(marks[-2]) > text.rfind(marks[-1]):
            return False
        return all(mark in text for mark in (*marks, self._expected))

    def _dropped_roles(self, messages: Sequence[Message]) -> list[str]:
        """Some templates have roles of their own, and many pass over one that they do not know."""
        roles = {message["role"] for message in messages} - {*_USUAL_ROLES, "developer"}
        if not roles:
            return []
        marks = {role: f"probe_{index}_" for index, role in enumerate(roles)}
        turns = [{"role": role, "content": mark} for role, mark in marks.items()]
        try:
            text = self._render([{"role": "user", "content": "probe_user"}, *turns])
        except DraftwireError:
            return []  # the template takes the chat itself or says what is wrong with it
        return [role for role, mark in marks.items() if mark not in text and "probe_user" in text]


def _probe(shape: str) -> tuple[list[Message], list[str]]:
    """A conversation, and the marks that it holds. A word is a role, a `call`, two `calls`, or `text+call`."""
    messages: list[Message] = []
    marks: list[str] = []
    unanswered: list[str] = []

    def mark() -> str:
        marks.append(f"probe{len(marks):04}")
        return marks[-1]

    def call() -> Message:
        unanswered.append(f"call{len(marks):05}")
        function = {"name": "probe", "arguments": {"probe_key": mark()}}
        return {"id": unanswered[-1], "type": "function", "function": function}

    for word in shape.split():
        if word == "tool":
            messages.append({"role": word, "content": mark(), "name": "probe", "tool_call_id": unanswered.pop(0)})
        elif word in _USUAL_ROLES:
            messages.append({"role": word, "content": mark()})
        else:
            calls = [call(), call()] if word == "calls" else [call()]
            messages.append({"role": "assistant", "content": mark() if "text" in word else "", "tool_calls": calls})
    return messages, marks


def _results_first(messages: list[Message]) -> list[Message]:
    """What was said while a call ran comes after its results."""
    turns: list[Message] = []
    for _, run in groupby(messages, lambda message: message["role"] == "assistant"):
        follows_call = bool(turns and turns[-1].get("tool_calls"))
        turns += sorted(run, key=lambda message: follows_call and message["role"] != "tool")
    return turns


def _system_as_user(messages: list[Message]) -> list[Message]:
    """A system message joins the user's messages beside it, or else becomes one."""
    turns: list[Message] = []
    for _, group in groupby(messages, lambda message: message["role"] in ("system", "user")):
        run = list(group)
        if any(message["role"] == "system" for message in run):
            turns.append(_joined(run) | {"role": "user"})
        else:
            turns += run
    return turns


def _one_system_message(messages: list[Message]) -> list[Message]:
    leading = list(takewhile(lambda message: message["role"] == "system", messages))
    later = _system_as_user(messages[len(leading) :])
    return [_joined(leading), *later] if leading else later


def _system_needs_a_user(messages: list[Message]) -> list[Message]:
    return messages if any(message["role"] == "user" for message in messages) else _system_as_user(messages)


def _system_needs_a_user_last(messages: list[Message]) -> list[Message]:
    """Mistral's templates write the system message into the last turn, and only if that is the user's."""
    return messages if messages[-1]["role"] == "user" else _system_as_user(messages)


def _user_first(messages: list[Message]) -> list[Message]:
    start = int(messages[0]["role"] == "system")
    if start == len(messages) or messages[start]["role"] != "assistant":
        return messages
    return [*messages[:start], {"role": "user", "content": ""}, *messages[start:]]


def _alternate(messages: list[Message]) -> list[Message]:
    turns: list[Message] = []
    for role, group in groupby(messages, lambda message: message["role"]):
        run = list(group)
        turns += [_joined(run)] if role in ("user", "assistant") else run
    return turns


def _one_call_a_turn(messages: list[Message]) -> list[Message]:
    """Each is followed by its own result: the one with its id, or else the next that is left."""
    turns: list[Message] = []
    for message, results in _with_results(messages):
        calls = message.get("tool_calls") or ()
        if len(calls) < 2:
            turns += [message, *results]
            continue
        places = {str(call.get("id")): index for index, call in enumerate(calls)}
        answers: list[list[Message]] = [[] for _ in calls]
        for index, result in enumerate(results):
            answers[places.get(str(result.get("tool_call_id")), min(index, len(calls) - 1))].append(result)
        for call, own in zip(calls, answers, strict=True):
            turns += [message | {"tool_calls": [call]}, *own]
            message = {"role": "assistant", "content": ""}
    return turns


def _text_apart_from_calls(messages: list[Message]) -> list[Message]:
    """It joins the result. In a turn of its own, it would show the model that it may announce a call and then stop."""
    turns: list[Message] = []
    for message, results in _with_results(messages):
        if not (message.get("tool_calls") and _text(message).strip()):
            turns += [message, *results]
        elif results:
            note = {"content": f"(With this call, the assistant wrote: {_text(message)})"}
            turns += [message | {"content": ""}, _joined([note, results[0]]), *results[1:]]
        else:
            turns += [{"role": "assistant", "content": _text(message)}, message | {"content": ""}]
    return turns


def _user_joins_result(messages: list[Message]) -> list[Message]:
    turns = messages[:1]
    for previous, message in pairwise(messages):
        if (previous["role"], message["role"]) == ("tool", "user"):
            turns[-1] = _joined([previous, {"content": f"(The user then wrote: {_text(message)})"}])
        else:
            turns.append(message)
    return turns


# In the order in which they are made.
_REPAIRS: list[tuple[Repair, list[str]]] = [
    (_results_first, ["user call system tool", "user call user tool"]),
    (_system_as_user, ["system user"]),
    (
        _one_system_message,
        ["system system user", "user system user", "system user assistant system user", "user system"],
    ),
    (_system_needs_a_user, ["system"]),
    (_user_first, ["assistant user"]),
    (_alternate, ["user user", "user assistant assistant user"]),
    (_one_call_a_turn, ["user calls tool tool"]),
    (_text_apart_from_calls, ["user text+call tool assistant user", "user text+call tool"]),
    (_user_joins_result, ["user call tool user"]),
    (_system_needs_a_user_last, ["system user call tool"]),
]


def _with_results(messages: list[Message]) -> list[tuple[Message, list[Message]]]:
    """Each message, with the tool results that follow it."""
    turns: list[tuple[Message, list[Message]]] = []
    for message in messages:
        if message["role"] == "tool" and turns:
            turns[-1][1].append(message)
        else:
            turns.append((message, []))
    return turns


def _joined(run: list[Message]) -> Message:
    """One message with all the text, reasoning and calls of these."""
    if len(run) == 1:
        return run[0]
    joined = {key: value for message in run for key, value in message.items()}
    joined["content"] = "\n\n".join(filter(None, map(_text, run)))
    thoughts = [str(thought) for thought in map(reasoning_of, run) if thought]
    if thoughts:
        joined |= dict.fromkeys(REASONING_KEYS, "\n\n".join(thoughts))
    if calls := [call for message in run for call in message.get("tool_calls") or ()]:
        joined["tool_calls"] = calls
    return joined


def reasoning_of(message: Message) -> Any:
    return next((message[key] for key in REASONING_KEYS if message.get(key)), None)


def _text(message: Message) -> str:
    content = message.get("content") or ""
    require(isinstance(content, str), "a message's content must be text")
    return content
