"""Chunks as a reply of OpenAI's /v1/responses, streamed or whole."""

import itertools
import time
from typing import Any

from orchestrator.api.block_reply import Block, BlockReply
from orchestrator.api.bodies import Json, speculation_usage
from orchestrator.api.openai.responses_request import ResponsesBody
from orchestrator.api.openai.responses_tools import CUSTOM_ARGUMENT, is_hosted

# By the kind of block, or of a call's tool: the prefix of its item's id, and the stem of its events' names.
_NAMES = {
    "content": ("msg", "output_text"),
    "reasoning": ("rs", "reasoning_text"),
    "function": ("fc", "function_call_arguments"),
    "custom": ("ctc", "custom_tool_call_input"),
    "tool_search": ("tsc", ""),  # its arguments have no events
}
_REPEATED = {"instructions", "metadata", "parallel_tool_calls", "temperature", "top_p", "tool_choice", "text"}


class ResponsesReply(BlockReply):
    def __init__(self, body: ResponsesBody, reply_id: str) -> None:
        super().__init__(reply_id)
        self._numbers = itertools.count()
        self._toolbox = body.toolbox
        self._input_sent = 0  # characters of the open custom call's input
        self._fixed = {
            **body.model_dump(include=_REPEATED | {"reasoning"}, by_alias=True, exclude_none=True),
            "tools": [tool for tool in body.tools if not is_hosted(tool)],
            "object": "response",
            "created_at": int(time.time()),
            "max_output_tokens": body.max_tokens,
            "store": False,
            "error": None,
        }

    def snapshot(self) -> Json:
        return {
            **self._fixed,
            "id": self.id,
            "model": self.model,
            "status": self._status,
            "incomplete_details": {"reason": "max_output_tokens"} if self._status == "incomplete" else None,
            "output": list(map(self._item, self.blocks)),
            "usage": self._usage() if self.finish else None,
            "seed": self.finish.seed if self.finish else None,
        }

    def keep_alive(self) -> list[Json]:
        """An event, since a comment does not reset a client's timer on parsed events."""
        if not self._begun:
            self._begun = True
            return self.begin()
        return [] if self.blocks else [self._event("in_progress", response=self.snapshot())]

    def begin(self) -> list[Json]:
        return [self._event(name, response=self.snapshot()) for name in ("created", "in_progress")]

    def open(self, block: Block) -> list[Json]:
        self._input_sent = 0
        item: Json = self._item(block) | {"status": "in_progress"} | ({} if block.kind == "call" else {"content": []})
        events = [self._event("output_item.added", output_index=block.index, item=item)]
        if block.kind != "call":
            events.append(self._block_event(block, "content_part.added", part=_part(block)))
        return events

    def extend(self, block: Block, text: str) -> list[Json]:
        kind = self._kind(block)
        if kind == "tool_search":
            return []
        if kind == "custom":
            begun = block.arguments(partial_string=True).get(CUSTOM_ARGUMENT)
            return self._input_delta(block, begun if isinstance(begun, str) else "")
        return [self._block_event(block, f"{_NAMES[kind][1]}.delta", delta=text)]

    def close(self, block: Block) -> list[Json]:
        kind = self._kind(block)
        done = f"{_NAMES[kind][1]}.done"
        if kind == "tool_search":
            events = []
        elif kind == "custom":
            text = _custom_input(block)
            events = [*self._input_delta(block, text), self._block_event(block, done, input=text)]
        elif kind == "function":
            events = [self._block_event(block, done, name=self._call(block)["name"], arguments=block.text)]
        else:
            events = [self._block_event(block, done, text=block.text)]
            events.append(self._block_event(block, "content_part.done", part=_part(block)))
        return [*events, self._event("output_item.done", output_index=block.index, item=self._item(block))]

    def end(self) -> list[Json]:
        return [self._event(self._status, response=self.snapshot())]

    @property
    def _status(self) -> str:
        return "in_progress" if not self.finish else "completed" if self.finish.reason == "stop" else "incomplete"

    def _item(self, block: Block) -> Json:
        cut_off = self._status == "incomplete" and block is self.blocks[-1]
        item = {"id": self._item_id(block), "status": "incomplete" if cut_off else "completed"}
        if block.kind == "call":
            return item | {"call_id": block.call_id} | self._call(block)
        if block.kind == "content":
            return item | {"type": "message", "role": "assistant", "content": [_part(block)]}
        return item | {"type": "reasoning", "summary": [], "content": [_part(block)]}

    def _call(self, block: Block) -> Json:
        """The model called a function. This is the call of the tool that the client declared."""
        entry = self._toolbox.entries[block.name]
        names = {"name": entry.declared.name}
        if entry.namespace:
            names["namespace"] = entry.namespace
        match entry.declared.type:
            case "custom":
                return {"type": "custom_tool_call", **names, "input": _custom_input(block)}
            case "tool_search":
                return {"type": "tool_search_call", "execution": "client", "arguments": block.arguments()}
        return {"type": "function_call", **names, "arguments": block.text}

    def _kind(self, block: Block) -> str:
        return self._toolbox.entries[block.name].declared.type if block.kind == "call" else block.kind

    def _item_id(self, block: Block) -> str:
        return f"{_NAMES[self._kind(block)][0]}_{block.id}"

    def _input_delta(self, block: Block, so_far: str) -> list[Json]:
        new = so_far[self._input_sent :]
        self._input_sent += len(new)
        return [self._block_event(block, "custom_tool_call_input.delta", delta=new)] if new else []

    def _usage(self) -> Json:
        usage = self.usage
        return {
            "input_tokens": usage.prompt_tokens,
            "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            **speculation_usage([self.finish]),
        }

    def _block_event(self, block: Block, name: str, /, **fields: Any) -> Json:
        if block.kind != "call":
            fields["content_index"] = 0
        if name.startswith("output_text"):
            fields["logprobs"] = []
        return self._event(name, item_id=self._item_id(block), output_index=block.index, **fields)

    def _event(self, name: str, /, **fields: Any) -> Json:
        return {"type": f"response.{name}", "sequence_number": next(self._numbers), **fields}


def _custom_input(block: Block) -> str:
    """If the model wrote other arguments, the tool gets them as they are, and can tell the model what is wrong."""
    text = block.arguments(partial_string=True).get(CUSTOM_ARGUMENT)
    return text if isinstance(text, str) else block.text


def _part(block: Block) -> Json:
    part: Json = {"type": _NAMES[block.kind][1], "text": block.text}
    return part | {"annotations": [], "logprobs": []} if block.kind == "content" else part
