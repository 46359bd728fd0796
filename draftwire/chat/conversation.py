"""Giving a template a conversation's tools, calls, results and thinking in the way that it shows them."""

import json
import re
from collections.abc import Sequence
from itertools import groupby
from typing import Any

from draftwire.chat.call_arguments import with_arguments
from draftwire.chat.habits import Habits
from draftwire.chat.patterns import CallForm
from draftwire.chat.turns import REASONING_KEYS, Message, reasoning_of
from draftwire.errors import require
from draftwire.generation import Tool

_SHORT_ID = re.compile("[A-Za-z0-9]{9}")
_INSTRUCTIONS = """\
You can call these tools:
{tools}

To call one, write this, with its name and your arguments:
{example}"""


def described(tool: Tool, habits: Habits) -> dict[str, Any]:
    given = {name: value for name, value in vars(tool).items() if value is not None}
    least = {"name": "", "description": "", "parameters": {"type": "object", "properties": {}}}
    return {"type": "function", "function": least | given if habits.needs_whole_tools else given}


def with_tools_described(messages: list[Message], tools: Sequence[Any], form: CallForm, forced: bool) -> list[Message]:
    """In the system message, for a template that has no place for `tools`."""
    listed = "\n".join(_json(tool["function"]) for tool in tools)
    text = _INSTRUCTIONS.format(tools=listed, example=form.write([("tool_name", {"argument_name": "value"})]))
    text += "\n\nYou must call a tool now." if forced else "\n\nIf no tool is needed, answer in plain text."
    first, *rest = messages
    if first.get("role") in ("system", "developer"):
        return [first | {"content": f"{first.get('content')}\n\n{text}"}, *rest]
    return [{"role": "system", "content": text}, *messages]


def fitted(messages: list[Message], habits: Habits, form: CallForm) -> list[Message]:
    """With their reasoning, calls and results as the template takes them."""
    messages = [_with_reasoning(dict(message), habits) for message in messages]
    _link_results(messages, habits, form)
    messages = [_with_calls(message, habits, form) for message in messages]
    return messages if habits.shows_results else _with_results_as_user_turns(messages)


def _with_reasoning(message: Message, habits: Habits) -> Message:
    reasoning = reasoning_of(message)
    if reasoning is None:
        needs_empty = habits.needs_reasoning and message.get("role") == "assistant"
        return message | dict.fromkeys(REASONING_KEYS, "") if needs_empty else message
    require(isinstance(reasoning, str), "a message's reasoning must be text")
    content = message.get("content")
    if habits.needs_thinking_as_part:
        content = [{"type": "thinking", "thinking": reasoning}, {"type": "text", "text": content}]
    return message | dict.fromkeys(REASONING_KEYS, reasoning) | {"content": content}


def _link_results(messages: list[Message], habits: Habits, form: CallForm) -> None:
    """Give calls and their results the ids that the model or its template expects."""
    pattern = form.call_id or ("{index:09}" if habits.needs_short_ids else "")
    renamed: dict[str, str] = {}
    index = 0
    for message in messages if pattern else ():
        calls = []
        for call in message.get("tool_calls") or ():
            old = str(call.get("id"))
            fits = not form.call_id and _SHORT_ID.fullmatch(old)
            renamed[old] = old if fits else pattern.format(name=call["function"].get("name"), index=index)
            calls.append({**call, "id": renamed[old]})
            index += 1
        if calls:
            message["tool_calls"] = calls
        if str(message.get("tool_call_id")) in renamed and "tool_call_id" in message:
            message["tool_call_id"] = renamed[str(message["tool_call_id"])]


def _with_calls(message: Message, habits: Habits, form: CallForm) -> Message:
    calls = message.get("tool_calls")
    if calls and not habits.shows_calls:
        written = form.write([(str(call["function"].get("name")), call["function"]["arguments"]) for call in calls])
        others = {key: value for key, value in message.items() if key != "tool_calls"}
        return others | {"content": f"{message['content']}\n{written}" if message.get("content") else written}
    if calls and habits.needs_arguments_as_text:
        return message | {"tool_calls": [with_arguments(call, _json(call["function"]["arguments"])) for call in calls]}
    return message


def _with_results_as_user_turns(messages: list[Message]) -> list[Message]:
    """One turn for a run of them, since such a template tends to insist that roles alternate."""
    turns: list[Message] = []
    for are_results, run in groupby(messages, lambda message: message.get("role") == "tool"):
        if are_results:
            results = (f"<tool_response>\n{message.get('content')}\n</tool_response>" for message in run)
            turns.append({"role": "user", "content": "\n".join(results)})
        else:
            turns += run
    return turns


def _json(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
