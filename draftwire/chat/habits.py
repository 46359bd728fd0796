"""What a chat template wants and what it shows, found by having it render a few small conversations."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from draftwire.chat.chat_template import ChatTemplates
from draftwire.chat.turns import REASONING_KEYS
from draftwire.errors import InvalidRequestError
from draftwire.generation import Chat

_ID, _LONG_ID = "probe1234", "call_0123456789abcdef"
_PARAMETERS = {"type": "object", "properties": {"probe_key": {"type": "string", "description": "A key."}}}
PROBE_TOOL: dict[str, Any] = {"name": "probe", "description": "probe_description", "parameters": _PARAMETERS}
_USER = {"role": "user", "content": "Hello"}
_ANSWER = {"role": "assistant", "content": "Hello"}


@dataclass(frozen=True)
class Habits:
    """The defaults are for a template that can take a conversation as it is."""

    evidence: str = ""  # its source and what it writes, in which forms are looked for
    shows_tools: bool = True
    shows_calls: bool = True
    shows_results: bool = True
    needs_whole_tools: bool = False  # with a description and parameters
    needs_arguments_as_text: bool = False
    needs_short_ids: bool = False  # Mistral's nine letters or digits
    needs_thinking_as_part: bool = False
    needs_reasoning: bool = False  # in each of the assistant's turns, even if it is empty


def find_habits(templates: ChatTemplates) -> Habits:
    def render(*messages: Mapping[str, Any], tool: Mapping[str, Any] = PROBE_TOOL) -> str:
        """Empty if the template refuses."""
        try:
            return templates.render(Chat(messages, {"tools": [{"type": "function", "function": tool}]}))
        except InvalidRequestError:
            return ""

    no_thought = dict.fromkeys(REASONING_KEYS, "")
    needs_reasoning = not render(_USER, _ANSWER, _USER) and bool(render(_USER, _ANSWER | no_thought, _USER))
    answer = _ANSWER | no_thought if needs_reasoning else _ANSWER

    def with_call(arguments: Any, call_id: str = _ID, **fields: Any) -> str:
        call = {"id": call_id, "type": "function", "function": {"name": "probe", "arguments": arguments}}
        result = {"role": "tool", "tool_call_id": call_id, "name": "probe", "content": "probe_result"}
        turn = {**answer, "content": "", "tool_calls": [call], **fields}
        return render(_USER, turn, result) or render(_USER, turn)

    plain = render(_USER)
    as_object, as_text = with_call({"probe_key": "probe_value"}), with_call('{"probe_key": "probe_value"}')
    if not (plain or as_object):
        return Habits(templates.source, shows_tools=templates.show_tools)
    needs_text = bool(as_text) and (not as_object or "{'probe_key'" in as_object)
    arguments, called = ("{}", as_text) if needs_text else ({}, as_object)
    by_key = with_call(arguments, **dict.fromkeys(REASONING_KEYS, "probe_thought"))
    by_part = with_call(arguments, content=[{"type": "thinking", "thinking": "probe_thought", "unread": "probe_dump"}])
    return Habits(
        evidence=templates.source + plain + called,
        shows_tools="probe_description" in plain + called,
        shows_calls="probe_value" in called,
        shows_results="probe_result" in called,
        needs_whole_tools=not render(_USER, tool={"name": "probe"}),
        needs_arguments_as_text=needs_text,
        needs_short_ids=("probe_result" in called) > ("probe_result" in with_call(arguments, _LONG_ID)),
        needs_thinking_as_part="probe_thought" not in by_key
        and "probe_thought" in by_part
        and "probe_dump" not in by_part,
        needs_reasoning=needs_reasoning,
    )
