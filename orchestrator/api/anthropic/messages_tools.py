# ruff: noqa: RUF012  (pydantic copies a default)
"""The tools of /v1/messages, which the conversation can load, add and withdraw."""

from typing import Literal

from draftwire import limits
from draftwire.errors import InvalidRequestError, require, require_at_most
from draftwire.generation import Tool
from orchestrator.api.bodies import Items, Json, text_field, type_of, validated
from orchestrator.api.chats import ClientTool, with_note

# The types of the tools that Anthropic's servers run begin with these.
_HOSTED_SEARCH = "tool_search_tool_"
_HOSTED = ("web_search_", "web_fetch_", "code_execution_", "advisor_", _HOSTED_SEARCH)


class CustomTool(ClientTool):
    ignored = frozenset({"cache_control", "eager_input_streaming"})  # arguments always stream

    type: Literal["custom"] = "custom"
    input_schema: Json
    input_examples: Items[Json] = []

    def as_function(self) -> Tool:
        description = with_note(self.description, "Examples of its input", self.input_examples)
        return Tool(self.name, description, self.input_schema, self.strict)


class Toolbox:
    def __init__(self, tools: list[Json]) -> None:
        self._functions: dict[str, Tool] = {}
        self._hidden: set[str] = set()
        # With no search to find them, deferred tools could never be called.
        lacks_search = any(type_of(fields).startswith(_HOSTED_SEARCH) for fields in tools)
        for index, fields in enumerate(tools):
            if not type_of(fields).startswith(_HOSTED):
                tool = self._add(fields, f"tools.{index}")
                if tool.defer_loading and not lacks_search:
                    self._hidden.add(tool.name)
        # Claude Code searches the web with such a request, and would take what the model makes up for results.
        if tools and not self._functions:
            raise InvalidRequestError(
                f"tools.0.type: {type_of(tools[0])} is not supported, and the request has no other tool"
            )

    def load(self, name: str) -> str:
        """Returns what the model is told."""
        if name in self._hidden and name in self._functions:
            self._hidden.remove(name)
            self._functions[name] = self._functions.pop(name)  # last, so that the other tools stay in the cache
        return f"The tool {name} is now available."

    def change(self, block: Json, where: str) -> str:
        """Applies a `tool_addition` or a `tool_removal`, and returns what the model is told."""
        tool = block.get("tool") or {}
        if type_of(tool) == "tool_definition":
            name = self._add(tool.get("definition"), f"{where}.tool.definition").name
        else:
            require(type_of(tool) == "tool_reference", f"{where}: a tool of type {type_of(tool)} is not supported")
            name = text_field(tool, "name", where)
        if type_of(block) == "tool_addition":
            return self.load(name)
        self._hidden.add(name)
        return f"The tool {name} is no longer available."

    def offered(self) -> list[Tool]:
        return [function for name, function in self._functions.items() if name not in self._hidden]

    def _add(self, fields: object, where: str) -> CustomTool:
        tool = validated(CustomTool, fields, where)
        self._functions[tool.name] = tool.as_function()
        require_at_most(limits.MAX_TOOLS, self._functions, "tools", "entries")
        return tool
