"""Chunks as a reply of Anthropic's /v1/messages, streamed or whole."""

from pydantic_core import from_json

from orchestrator.api.block_reply import Block, BlockReply
from orchestrator.api.bodies import Json, speculation_usage

# By the kind of block: the type of its deltas, and their field.
_DELTAS = {
    "content": ("text_delta", "text"),
    "reasoning": ("thinking_delta", "thinking"),
    "call": ("input_json_delta", "partial_json"),
}


class MessagesReply(BlockReply):
    def __init__(self, model: str) -> None:
        super().__init__("msg", model)

    def snapshot(self) -> Json:
        header = {"id": self.id, "type": "message", "role": "assistant", "model": self.model}
        return {**header, "content": list(map(_content, self.blocks)), **self._ending(), "usage": self._usage()}

    def keep_alive(self) -> list[Json]:
        return [{"type": "ping"}]

    def begin(self) -> list[Json]:
        return [{"type": "message_start", "message": self.snapshot()}]

    def open(self, block: Block) -> list[Json]:
        empty = {"signature": ""} if block.kind == "reasoning" else {}
        return [{"type": "content_block_start", "index": block.index, "content_block": _content(block) | empty}]

    def extend(self, block: Block, text: str) -> list[Json]:
        kind, field = _DELTAS[block.kind]
        return [_delta(block, {"type": kind, field: text})]

    def close(self, block: Block) -> list[Json]:
        signed = (
            [_delta(block, {"type": "signature_delta", "signature": block.id})] if block.kind == "reasoning" else []
        )
        return [*signed, {"type": "content_block_stop", "index": block.index}]

    def end(self) -> list[Json]:
        return [{"type": "message_delta", "delta": self._ending(), "usage": self._usage()}, {"type": "message_stop"}]

    def _ending(self) -> Json:
        if not self.finish:
            return {"stop_reason": None, "stop_sequence": None, "seed": None}
        if self.finish.context_full:
            reason = "model_context_window_exceeded"
        elif self.finish.reason == "length":
            reason = "max_tokens"
        elif self.finish.stop_string:
            reason = "stop_sequence"
        else:
            reason = "tool_use" if any(block.kind == "call" for block in self.blocks) else "end_turn"
        return {"stop_reason": reason, "stop_sequence": self.finish.stop_string or None, "seed": self.finish.seed}

    def _usage(self) -> Json:
        return {
            "input_tokens": self.usage.prompt_tokens - self.usage.cached_tokens,
            "cache_read_input_tokens": self.usage.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": self.usage.completion_tokens,
            **speculation_usage([self.finish]),
        }


def _delta(block: Block, delta: Json) -> Json:
    return {"type": "content_block_delta", "index": block.index, "delta": delta}


def _content(block: Block) -> Json:
    if block.kind == "call":
        return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": _input(block.text)}
    if block.kind == "reasoning":  # some clients drop a thought without a signature; nothing checks this one
        return {"type": "thinking", "thinking": block.text, "signature": block.id}
    return {"type": "text", "text": block.text}


def _input(arguments: str) -> Json:
    """Of a call that was cut off, the arguments that are whole, which is what the client's stream helper keeps."""
    try:
        value = from_json(arguments, allow_partial=True, allow_inf_nan=False)
    except ValueError:
        return {}
    return value if isinstance(value, dict) else {}
