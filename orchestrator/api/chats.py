# ruff: noqa: RUF012  (pydantic copies a default)
"""What the dialects' chat requests share."""

from typing import Any

from orchestrator.api.bodies import Body, Json


class ChatLike(Body):
    chat_template_kwargs: dict[str, Any] = {}

    def variables(self, effort: str | None, **others: Any) -> Json:
        """For the template. Some read an effort, and others one of two switches."""
        switches = thinking_switches(effort != "none") if effort else {}
        given = {"reasoning_effort": effort, **others}
        return (
            switches | {name: value for name, value in given.items() if value is not None} | self.chat_template_kwargs
        )


def thinking_switches(on: bool) -> Json:
    return {"enable_thinking": on, "thinking": on}


def call_message(call_id: str, name: str, arguments: Any) -> Json:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
