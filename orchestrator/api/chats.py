# ruff: noqa: RUF012  (pydantic copies a default)
"""What the dialects' chat requests share."""

import json
from typing import Any

from pydantic import Field, field_validator

from draftwire.errors import InvalidRequestError
from draftwire.images.content import Content, Image, joined
from orchestrator.api.bodies import Body, Items, Json, Strict, text_of_parts, type_of


class ChatLike(Body):
    chat_template_kwargs: dict[str, Any] = {}

    def variables(self, effort: str | None, **others: Any) -> Json:
        """For the template. Some read an effort, and others one of two switches."""
        switches = thinking_switches(effort != "none") if effort else {}
        given = {"reasoning_effort": effort, **others}
        return (
            switches | {name: value for name, value in given.items() if value is not None} | self.chat_template_kwargs
        )


class ClientTool(Strict):
    """What Responses and Messages both say of a tool that the client runs."""

    name: str = Field(min_length=1)
    description: str | None = None
    strict: bool | None = None
    defer_loading: bool = False
    allowed_callers: Items[str] = ["direct"]

    @field_validator("allowed_callers")
    @classmethod
    def _require_direct(cls, callers: list[str]) -> list[str]:
        if "direct" not in callers:
            raise ValueError("only direct calls are supported")
        return callers


def with_note(description: str | None, title: str, note: Any) -> str | None:
    """Templates show a tool's description, and have no place for anything else that is said about it."""
    if not note:
        return description
    text = note if isinstance(note, str) else json.dumps(note, ensure_ascii=False)
    return f"{description or ''}\n\n{title}:\n{text}".lstrip()


def thinking_switches(on: bool) -> Json:
    return {"enable_thinking": on, "thinking": on}


def call_message(call_id: str, name: str, arguments: Any) -> Json:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def content_of_parts(content: Any, where: str) -> Content:
    """From text, or from a list of any dialect's parts of text and images."""
    if not isinstance(content, list):
        return text_of_parts(content, where)
    return joined(_image(part, where) or text_of_parts([part], where) for part in content)


def _image(part: Any, where: str) -> Image | None:
    match part:
        case {"type": "image_url" | "input_image", "image_url": {"url": str(url)} | str(url)}:
            return Image.from_url(url, where)
        case {"type": "image", "source": {"type": "url", "url": str(url)}}:
            return Image.from_url(url, where)
        case {"type": "image", "source": {"type": "base64", "data": str(data)}}:
            return Image.from_base64(data, where)
        case {"type": "image_url" | "input_image" | "image"}:
            problem = "needs its URL or its data in base64; a stored file is not supported"
            raise InvalidRequestError(f"{where}: a part of type {type_of(part)} {problem}")
    return None
