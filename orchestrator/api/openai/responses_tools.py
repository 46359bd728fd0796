"""The tools of /v1/responses. A model knows only functions, so each tool that the client runs becomes one."""

from dataclasses import dataclass
from typing import Literal

from draftwire import limits
from draftwire.errors import FieldError, require, require_at_most
from draftwire.generation import Tool
from orchestrator.api.bodies import Items, Json, Strict, type_of, validated
from orchestrator.api.chats import ClientTool, with_note

SEARCH = "tool_search"
CUSTOM_ARGUMENT = "input"

_DEFAULT_NAMESPACE = "functions"
# The types of the tools that OpenAI's servers run begin with these.
_HOSTED = ("web_search", "file_search", "code_interpreter", "image_generation", "mcp", "clock", "programmatic_tool")


class FunctionTool(ClientTool):
    ignored = frozenset({"async"})  # it allows the model not to wait for the result, and ours always waits

    type: Literal["function"]
    parameters: Json | None = None
    output_schema: Json | None = None

    def as_function(self, name: str, description: str | None) -> Tool:
        return Tool(
            name, with_note(description, "Its output's schema", self.output_schema), self.parameters, self.strict
        )


class CustomFormat(Strict):
    type: Literal["text", "grammar"] = "text"
    syntax: Literal["lark", "regex"] = "lark"
    definition: str = ""


class CustomTool(ClientTool):
    """It takes free text, which the model writes as the function's one argument."""

    ignored = FunctionTool.ignored

    type: Literal["custom"]
    format: CustomFormat = CustomFormat()

    def as_function(self, name: str, description: str | None) -> Tool:
        text: Json = {"type": "string", "description": "The tool's whole input, as plain text."}
        is_regex = self.format.syntax == "regex"
        if is_regex:
            text["pattern"] = f"^(?:{self.format.definition})$"
        else:
            description = with_note(description, "Its input must follow this Lark grammar", self.format.definition)
        parameters = {
            "type": "object",
            "properties": {CUSTOM_ARGUMENT: text},
            "required": [CUSTOM_ARGUMENT],
            "additionalProperties": False,
        }
        return Tool(name, description, parameters, strict=is_regex or None)


class SearchTool(ClientTool):
    """The client's own search, whose results load more tools."""

    type: Literal["tool_search"]
    name: str = SEARCH
    execution: Literal["client"]
    parameters: Json | None = None

    def as_function(self, name: str, description: str | None) -> Tool:
        return Tool(name, description, self.parameters)


class Namespace(Strict):
    type: Literal["namespace"]
    name: str
    description: str = ""
    tools: Items[Json]


Declaration = FunctionTool | CustomTool | SearchTool
_DECLARATIONS: dict[str, type[Declaration]] = {"function": FunctionTool, "custom": CustomTool, SEARCH: SearchTool}


@dataclass(frozen=True)
class Entry:
    declared: Declaration
    namespace: str | None
    function: Tool


class Toolbox:
    """A request's tools, by the name that the model knows."""

    def __init__(self) -> None:
        self.entries: dict[str, Entry] = {}
        self._loaded: set[str] = set()

    def add(self, tools: list[Json], where: str, loaded: bool = False) -> list[str]:
        """Returns their names. A later declaration of a tool replaces the earlier one."""
        names = []
        for index, fields in enumerate(tools):
            if type_of(fields) == "namespace":
                names += self._add_namespace(validated(Namespace, fields, f"{where}.{index}"), f"{where}.{index}")
            elif not is_hosted(fields):
                names.append(self._add(fields, f"{where}.{index}"))
        if loaded:
            self._loaded.update(names)
        return names

    def choose(self, reference: Json) -> str:
        """The name of a tool that `tool_choice` refers to. That loads it, if it was deferred."""
        kind = type_of(reference)
        require(kind in _DECLARATIONS, f"tool_choice: a tool of type {kind} is not supported")
        name = function_name(reference.get("namespace"), str(reference.get("name", SEARCH)))
        self._loaded.add(name)
        return name

    def offered(self) -> list[Tool]:
        """A deferred tool waits until a search finds it, if the client has one."""
        searches = any(isinstance(entry.declared, SearchTool) for entry in self.entries.values())
        return [
            entry.function
            for name, entry in self.entries.items()
            if name in self._loaded or not (searches and entry.declared.defer_loading)
        ]

    def _add_namespace(self, namespace: Namespace, where: str) -> list[str]:
        names: list[str] = []
        for index, fields in enumerate(namespace.tools):
            about = "" if names else namespace.description  # the model needs to read it only once
            names.append(self._add(fields, f"{where}.tools.{index}", namespace.name, about))
        return names

    def _add(self, fields: Json, where: str, namespace: str | None = None, about: str = "") -> str:
        kind = type_of(fields)
        if kind not in _DECLARATIONS:
            raise FieldError(f"{where}.type: a tool of type {kind} is not supported", f"{where}.type", "invalid_value")
        declared = validated(_DECLARATIONS[kind], fields, where)
        name = function_name(namespace, declared.name)
        if earlier := self.entries.get(name):
            require(earlier.namespace == namespace, f"{where}: another tool also has the name {name[:100]}")
        description = with_note(declared.description, f"About the {namespace} tools", about)
        self.entries[name] = Entry(declared, namespace, declared.as_function(name, description))
        require_at_most(limits.MAX_TOOLS, self.entries, "tools", "entries")
        return name


def is_hosted(fields: Json) -> bool:
    if type_of(fields) == SEARCH:
        return fields.get("execution") != "client"
    return type_of(fields).startswith(_HOSTED)


def function_name(namespace: object, name: str) -> str:
    if not namespace or namespace == _DEFAULT_NAMESPACE:
        return name
    prefixed = f"{namespace}__{name}"
    require(
        len(prefixed) <= limits.MAX_TOOL_NAME, f"the name {prefixed[:100]} is over {limits.MAX_TOOL_NAME} characters"
    )
    return prefixed
