# ruff: noqa: RUF012  (pydantic copies a default)
"""The bodies of OpenAI's two completion requests."""

from dataclasses import replace
from typing import Any, Literal

from pydantic import Field

from draftwire import limits
from draftwire.errors import require
from draftwire.generation import Infill, Request
from orchestrator.api.bodies import TOO_MANY_CHOICES, Body, Items, Strict
from orchestrator.api.chats import ChatLike


class CompletionBody(Body):
    prompt: str | Items[int] | Items[str] | Items[Items[int]]
    logprobs: int | None = None
    echo: bool = False
    suffix: str | None = None

    def requests(self) -> list[Request]:
        batched = isinstance(self.prompt, list) and self.prompt and not isinstance(self.prompt[0], int)
        prompts: Any = self.prompt if batched else [self.prompt]
        require(len(prompts) * max(self.n, 1) <= limits.MAX_CHOICES, TOO_MANY_CHOICES)
        if self.suffix:
            require(all(isinstance(prompt, str) for prompt in prompts), "with a suffix, the prompt must be text")
            most = limits.MAX_REQUEST_BYTES  # each prompt has its own copy
            require(len(prompts) * len(self.suffix) <= most, f"the prompts' suffixes are over {most} characters")
            prompts = [Infill(prompt, self.suffix) for prompt in prompts]
        max_tokens = 16 if self.max_tokens is None else self.max_tokens  # OpenAI's default
        first = self.request(prompts[0], max_tokens, self.logprobs)
        if self.echo:
            wanted = [count for count in (self.logprobs, self.prompt_logprobs) if count is not None]
            first = replace(first, echo=True, prompt_logprobs=max(wanted, default=None))
        return [replace(first, prompt=prompt) for prompt in prompts]


class Function(Strict):
    name: str = Field(min_length=1)
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class Tool(Strict):
    ignored = frozenset({"cache_control"})

    type: Literal["function"]
    function: Function


class AllowedTools(Strict):
    mode: Literal["auto", "required"]
    tools: Items[Tool] = Field(min_length=1)


class ToolSubset(Strict):
    type: Literal["allowed_tools"]
    allowed_tools: AllowedTools


class ChatBody(ChatLike):
    neutral = ChatLike.neutral | {"echo": (False,)}

    messages: Items[dict[str, Any]]
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: int | None = Field(None, ge=0, le=limits.MAX_LOGPROBS)
    tools: Items[Tool] = []
    tool_choice: Literal["none", "auto", "required"] | Tool | ToolSubset = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    verbosity: str | None = None
    include_reasoning: bool = True
    add_generation_prompt: bool = True
    continue_final_message: bool = False
