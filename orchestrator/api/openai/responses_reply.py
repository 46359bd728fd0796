"""Chunks as a reply of OpenAI's /v1/responses, streamed or whole."""

import itertools
import time
from typing import Any

from orchestrator.api.block_reply import Block, BlockReply
from orchestrator.api.bodies import Json, speculation_usage
from orchestrator.api.openai.responses_request import ResponsesBody

# By the kind of block: the prefix of its item's id, and the stem of its events' names.
_NAMES = {
    "content": ("msg", "output_text"),
    "reasoning": ("rs", "reasoning_text"),
    "call": ("fc", "function_call_arguments"),
}
_REPEATED = {"instructions", "metadata", "parallel_tool_calls", "temperature", "top_p", "tools", "tool_choice", "text"}


class ResponsesReply(BlockReply):
    def __init__(self, body: ResponsesBody, model: str) -> None:
        super().__init__("resp", model)
        self._numbers = itertools.count()
        self._fixed = {
            **body.model_dump(include=_REPEATED | {"reasoning"}, by_alias=True, exclude_none=True),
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
        item: Json = self._item(block) | {"status": "in_progress"} | ({} if block.kind == "call" else {"content": []})
        events = [self._event("output_item.added", output_index=block.index, item=item)]
        if block.kind != "call":
            events.append(self._block_event(block, "content_part.added", part=_part(block)))
        return events

    def extend(self, block: Block, text: str) -> list[Json]:
        return [self._block_event(block, f"{_NAMES[block.kind][1]}.delta", delta=text)]

    def close(self, block: Block) -> list[Json]:
        done = f"{_NAMES[block.kind][1]}.done"
        if block.kind == "call":
            events = [self._block_event(block, done, name=block.name, arguments=block.text)]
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
        item = {"id": _item_id(block), "status": "incomplete" if cut_off else "completed"}
        if block.kind == "call":
            return item | {
                "type": "function_call",
                "call_id": block.call_id,
                "name": block.name,
                "arguments": block.text,
            }
        own: Json = (
            {"type": "message", "role": "assistant"}
            if block.kind == "content"
            else {"type": "reasoning", "summary": []}
        )
        return item | own | {"content": [_part(block)]}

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
        return self._event(name, item_id=_item_id(block), output_index=block.index, **fields)

    def _event(self, name: str, /, **fields: Any) -> Json:
        return {"type": f"response.{name}", "sequence_number": next(self._numbers), **fields}


def _item_id(block: Block) -> str:
    return f"{_NAMES[block.kind][0]}_{block.id}"


def _part(block: Block) -> Json:
    part: Json = {"type": _NAMES[block.kind][1], "text": block.text}
    return part | {"annotations": [], "logprobs": []} if block.kind == "content" else part
