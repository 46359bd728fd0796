"""The `Chat` message of generation.proto."""

import json
from collections.abc import Mapping
from typing import Any

from draftwire import limits
from draftwire.errors import require, require_at_most
from draftwire.generation import Chat, Tool, ToolChoice
from draftwire.images.content import Content, Image, as_content, joined
from draftwire.json_limits import parse_json
from draftwire.v1 import generation_pb2 as pb
from draftwire.wire.common import optional

_TOOL_CHOICES: dict[ToolChoice, pb.ToolChoice.ValueType] = {
    "auto": pb.TOOL_CHOICE_UNSPECIFIED,
    "none": pb.TOOL_CHOICE_NONE,
    "required": pb.TOOL_CHOICE_REQUIRED,
}
_TOOL_CHOICE_NAMES = {number: name for name, number in _TOOL_CHOICES.items()}
_TEXT_FIELDS = ("role", "content", "reasoning", "tool_call_id")


def encode_chat(chat: Chat) -> pb.Chat:
    require(chat.tool_choice in _TOOL_CHOICES, f"tool_choice must be one of {', '.join(_TOOL_CHOICES)}")
    return pb.Chat(
        messages=map(_encode_turn, chat.messages),
        template_kwargs_json=json.dumps(dict(chat.template_kwargs)),
        tools=map(_encode_tool, chat.tools),
        tool_choice=_TOOL_CHOICES[chat.tool_choice],
        allowed_tools=chat.allowed_tools,
        parallel_tool_calls=chat.parallel_tool_calls,
        continue_final_message=chat.continue_final_message,
        raw_output=chat.raw_output,
    )


def decode_chat(message: pb.Chat) -> Chat:
    require_at_most(limits.MAX_MESSAGES, message.messages, "the chat", "messages")
    require_at_most(limits.MAX_TOOLS, message.tools, "tools")
    require_at_most(limits.MAX_TOOLS, message.allowed_tools, "allowed_tools")
    values = sum(len(turn.tool_calls) + len(turn.parts) for turn in message.messages)
    require(values <= limits.MAX_CHAT_VALUES, f"the chat holds more than {limits.MAX_CHAT_VALUES} values")
    require(message.tool_choice in _TOOL_CHOICE_NAMES, f"tool_choice {message.tool_choice} is not a known value")
    return Chat(
        list(map(_decode_turn, message.messages)),
        _object(message.template_kwargs_json or "{}", "template_kwargs_json"),
        tuple(map(_decode_tool, message.tools)),
        _TOOL_CHOICE_NAMES[message.tool_choice],
        tuple(message.allowed_tools),
        optional(message, "parallel_tool_calls", True),
        message.continue_final_message,
        message.raw_output,
    )


def _encode_turn(turn: Mapping[str, Any]) -> pb.ChatMessage:
    fields, others = {name: turn[name] for name in _TEXT_FIELDS if name in turn}, _other_fields(turn)
    if isinstance(turn.get("content"), list | tuple):
        content = fields["content"] = as_content(turn["content"])
        if isinstance(content, list):
            fields |= {"content": "", "parts": map(_encode_part, content)}
    return pb.ChatMessage(
        **fields,
        tool_calls=map(_encode_call, turn.get("tool_calls") or ()),
        other_fields_json=json.dumps(others) if others else "",
    )


def _encode_part(part: str | Image) -> pb.ContentPart:
    if isinstance(part, str):
        return pb.ContentPart(text=part)
    return pb.ContentPart(image_url=part.url) if part.url else pb.ContentPart(image=part.data)


def _decode_part(part: pb.ContentPart) -> str | Image:
    if part.HasField("image_url"):
        return Image.from_url(part.image_url)
    return Image(part.image) if part.HasField("image") else part.text


def _decode_content(turn: pb.ChatMessage) -> Content:
    return joined([turn.content, *map(_decode_part, turn.parts)], "") if turn.parts else turn.content


def _encode_call(call: Mapping[str, Any]) -> pb.ToolCall:
    name, arguments = call["function"]["name"], call["function"].get("arguments")
    text = json.dumps(arguments, ensure_ascii=False) if isinstance(arguments, dict) else arguments
    return pb.ToolCall(id=call.get("id") or "", name=name, arguments=text)


def _other_fields(turn: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in turn.items() if name not in (*_TEXT_FIELDS, "tool_calls")}


def _decode_turn(turn: pb.ChatMessage) -> dict[str, Any]:
    calls = [
        {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
        for call in turn.tool_calls
    ]
    known = {"reasoning": turn.reasoning, "tool_calls": calls, "tool_call_id": turn.tool_call_id}
    given = {name: value for name, value in known.items() if value}
    others = _other_fields(_object(turn.other_fields_json, "other_fields_json")) if turn.other_fields_json else {}
    return {"role": turn.role, "content": _decode_content(turn), **given, **others}


def _encode_tool(tool: Tool) -> pb.Tool:
    parameters = None if tool.parameters is None else json.dumps(dict(tool.parameters))
    return pb.Tool(name=tool.name, description=tool.description, parameters_json=parameters, strict=tool.strict)


def _decode_tool(tool: pb.Tool) -> Tool:
    parameters = _object(tool.parameters_json, "parameters_json") if tool.parameters_json else None
    return Tool(tool.name, optional(tool, "description"), parameters, optional(tool, "strict"))


def _object(text: str, what: str) -> Any:
    value = parse_json(text.encode(), what)
    require(isinstance(value, dict), f"{what} must be a JSON object")
    return value
