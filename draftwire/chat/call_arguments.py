"""The arguments of a chat's earlier tool calls. Clients and logs have JSON text, and templates want an object."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from draftwire.errors import InvalidRequestError
from draftwire.json_limits import parse_json


def with_parsed_arguments(message: Mapping[str, Any]) -> dict[str, Any]:
    calls = message.get("tool_calls")
    return {**message, "tool_calls": list(map(_parsed, calls))} if isinstance(calls, list | tuple) else dict(message)


def with_arguments(call: Mapping[str, Any], arguments: Any) -> dict[str, Any]:
    return {**call, "function": {**call["function"], "arguments": arguments}}


def _parsed(call: Any) -> Any:
    if not isinstance(call, Mapping) or not isinstance(call.get("function"), Mapping):
        return call
    arguments = call["function"].get("arguments") or {}
    if isinstance(arguments, str):
        with suppress(InvalidRequestError):  # such as those of a call that was cut off, which stay text
            arguments = parse_json(arguments.encode(errors="surrogatepass"), "a call's arguments")
    return with_arguments(call, arguments)
