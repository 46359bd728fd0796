"""Fitting a conversation to its template, so that the model sees all of it: tools, calls, results and thinking."""

import json
import re
from collections.abc import Sequence
from itertools import groupby
from typing import Any

from draftwire.call_arguments import with_arguments
from draftwire.errors import require
from draftwire.generation import Chat, Tool
from orchestrator.text.chat.habits import Habits
from orchestrator.text.parsing.patterns import CallForm

Message = dict[str, Any]

_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")  # templates differ in which they read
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


def fitted(chat: Chat, tools: Sequence[Any], habits: Habits, form: CallForm) -> list[Message]:
    """The chat's messages. `tools` are the descriptions of those that the model may call."""
    messages = [_with_reasoning(dict(message), habits) for message in chat.messages]
    _link_results(messages, habits, form)
    messages = [_with_calls(message, habits, form) for message in messages]
    if not habits.shows_results:
        messages = _with_results_as_user_turns(messages)
    if tools and not habits.shows_tools:
        messages = _with_instructions(messages, _instructions(tools, form, chat.tool_choice == "required"), habits)
    return messages


def _with_reasoning(message: Message, habits: Habits) -> Message:
    reasoning = next((message[key] for key in _REASONING_KEYS if message.get(key)), None)
    if reasoning is None:
        return message
    require(isinstance(reasoning, str), "a message's reasoning must be text")
    content = message.get("content")
    if habits.refuses_thinking_beside_content and content and message.get("tool_calls"):
        reasoning, content = f"{reasoning}\n\n{content}", ""
    if habits.needs_thinking_as_part:
        content = [{"type": "thinking", "thinking": reasoning}, {"type": "text", "text": content}]
    return message | dict.fromkeys(_REASONING_KEYS, reasoning) | {"content": content}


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


def _instructions(tools: Sequence[Any], form: CallForm, forced: bool) -> str:
    listed = "\n".join(_json(tool["function"]) for tool in tools)
    text = _INSTRUCTIONS.format(tools=listed, example=form.write([("tool_name", {"argument_name": "value"})]))
    return f"{text}\n\n{'You must call a tool now.' if forced else 'If no tool is needed, answer in plain text.'}"


def _with_instructions(messages: list[Message], text: str, habits: Habits) -> list[Message]:
    if not messages:
        return messages
    first, *rest = messages
    if first.get("role") == "system":
        return [first | {"content": f"{first.get('content')}\n\n{text}"}, *rest]
    if habits.shows_system:
        return [{"role": "system", "content": text}, *messages]
    return [first | {"content": f"{text}\n\n{first.get('content')}"}, *rest]


def _json(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
