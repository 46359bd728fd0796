"""Whatever the installed SDKs' request types can say is taken, or else refused and listed here."""

import json
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from functools import cache
from types import NoneType, UnionType
from typing import Literal, Required, Union, get_args, get_origin

import pytest
from anthropic.types import message_create_params as messages
from anthropic.types.beta import message_create_params as beta_messages
from openai.types import completion_create_params as completions
from openai.types.chat import completion_create_params as chat
from openai.types.responses import response_create_params as responses
from pydantic import BaseModel
from typing_extensions import get_type_hints, is_typeddict

from draftwire.errors import InvalidRequestError
from orchestrator.api.endpoints import ENDPOINTS

SENT_AS_HEADERS = {"betas", "workspace_id"}
EXAMPLES = {str: "1", int: 1, float: 0.5, bool: False}
USABLE = {"schema": {}, "call_id": "1"}  # optional fields that a value is of no use without
TEXT_DOCUMENT = {"type": "document", "source": {"type": "text", "data": "1"}}

# Patterns for `field`, `field=value` and `field:type`.
REFUSED_BY_CHAT = [
    *("audio", "modalities=audio", "content:file", "content:image_url", "content:input_audio"),  # not text
    *("functions", "function_call", "messages"),  # the deprecated way to call, with its role `function`
    *("moderation", "web_search_options", "tool*:custom"),
    "top_logprobs",  # without `logprobs`
    "tool_choice:allowed_tools",  # its tools have no type in the SDK, so the example names none
]
REFUSED_BY_RESPONSES = [
    *("*:input_audio", "*:input_file", "*:input_image", "*:input_video_reference"),  # not text
    # What needs a server that stores things. The bare `input` is an item reference.
    *("previous_response_id", "conversation", "prompt", "input", "background=True", "completion_window=?h"),
    *("continuation_id", "context_management:*", "input:compaction*", "persistent", "input:reasoning_deadline"),
    # Tools that only OpenAI's own models know how to call, and calls of hosted tools.
    *("*:apply_patch*", "*:computer*", "*:local_shell*", "*:shell*", "*:video_*", "input:clock_*"),
    *("input:code_interpreter_call", "input:file_search_call", "input:image_generation_call", "input:mcp_*"),
    *("input:web_search_call", "input:current_time_reminder", "input:program*", "allowed_callers=programmatic"),
    *("tool_choice:file_search", "tool_choice:mcp", "tool_choice:programmatic_tool_calling"),
    "tool_choice:allowed_tools",
    # Not built.
    *("mode", "mode=pro", "moderation", "prewarm=True", "truncation=auto", "input:configuration_update"),
    *("top_logprobs", "include=message.output_text.logprobs"),
]
REFUSED_BY_MESSAGES = [
    *("content:image", "source:base64", "source:url", "source:file", "content:browser_state"),  # not text
    # Anthropic's own tools, whose types end in a date. A hosted one is refused only where it is the only tool.
    *("tools:*_20??????", "content:server_tool_use", "content:*_tool_result", "allowed_callers=code_execution_*"),
    *("container", "content:container_upload"),
    *("content:thinking", "content:redacted_thinking", "content:tool_use", "content:tool_result"),  # in the wrong role
    *("enabled=True", "thinking:between_tools"),  # the first is of citations
]
REFUSED_BY_BETA_MESSAGES = [
    *REFUSED_BY_MESSAGES,
    *("mcp_servers:url", "*:mcp_*", "content:fallback", "compaction:*", "content:compaction", "edits:*"),
    *("thread:*", "resumption:enabled", "server_timeout_minutes", "task_budget:tokens"),
    *("content:tool_addition", "content:tool_removal"),  # in the wrong role
    "definition:*_20??????",
]


@cache
def fields_of(kind):
    return {name: hint for name, hint in get_type_hints(kind).items() if name not in SENT_AS_HEADERS}


@cache
def required_of(kind):
    return [name for name, hint in get_type_hints(kind, include_extras=True).items() if get_origin(hint) is Required]


def least(kind):
    """The smallest value of a type."""
    origin, arguments = get_origin(kind), get_args(kind)
    if is_typeddict(kind):
        fields = fields_of(kind)
        value = {name: least(fields[name]) for name in required_of(kind)}
        if value.get("type") == "document":
            return TEXT_DOCUMENT
        return value | {name: example for name, example in USABLE.items() if name in fields}
    if origin is Literal:
        return arguments[0]
    if origin in (Union, UnionType):
        return least(arguments[0])
    if origin in (list, Iterable, Sequence):
        return [least(arguments[0])]
    return EXAMPLES.get(kind, {})


def refusals(kind, name, is_taken):
    """The names of the fields, types and values within `kind` that are refused. Nothing inside those is tried."""
    origin, arguments = get_origin(kind), get_args(kind)
    if origin in (Union, UnionType):
        for member in set(arguments) - {NoneType}:
            yield from refusals(member, name, is_taken)
    elif origin in (list, Iterable, Sequence):
        yield from refusals(arguments[0], name, lambda item: is_taken([item]))
    elif origin is Literal or kind is bool:
        yield from (f"{name}={value}" for value in arguments or (False, True) if not is_taken(value))
    elif isinstance(kind, type) and issubclass(kind, BaseModel):
        return  # a block of a reply, which is sent as its request type is
    elif not is_taken(base := least(kind)):
        yield f"{name}:{base['type']}" if is_typeddict(kind) and "type" in base else name
    elif is_typeddict(kind):
        for field, hint in fields_of(kind).items():
            yield from refusals(hint, field, lambda value, field=field: is_taken(base | {field: value}))


@pytest.mark.parametrize(
    ("route", "kind", "expected"),
    [
        ("/v1/completions", completions.CompletionCreateParamsStreaming, []),
        ("/v1/chat/completions", chat.CompletionCreateParamsStreaming, REFUSED_BY_CHAT),
        ("/v1/responses", responses.ResponseCreateParamsStreaming, REFUSED_BY_RESPONSES),
        ("/v1/messages", messages.MessageCreateParamsStreaming, REFUSED_BY_MESSAGES),
        ("/v1/messages", beta_messages.MessageCreateParamsStreaming, REFUSED_BY_BETA_MESSAGES),
    ],
    ids=["completions", "chat", "responses", "messages", "beta messages"],
)
def test_only_what_is_listed_is_refused(route, kind, expected):
    def is_taken(body):
        try:
            ENDPOINTS[route].read(json.dumps(body).encode(), "id")
        except InvalidRequestError:
            return False
        return True

    refused = sorted(set(refusals(kind, "body", is_taken)))
    assert [name for name in refused if not any(fnmatchcase(name, pattern) for pattern in expected)] == []
    assert [pattern for pattern in expected if not any(fnmatchcase(name, pattern) for name in refused)] == []
