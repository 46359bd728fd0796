"""Chunks as a reply of Anthropic's /v1/messages, streamed or whole."""

from orchestrator.api.anthropic.messages_request import MessagesBody
from orchestrator.api.anthropic.signatures import signature_of
from orchestrator.api.block_reply import Block, BlockReply
from orchestrator.api.bodies import Json, speculation_usage

# By the kind of block: the type of its deltas, and their field.
_DELTAS = {
    "content": ("text_delta", "text"),
    "reasoning": ("thinking_delta", "thinking"),
    "call": ("input_json_delta", "partial_json"),
}


class MessagesReply(BlockReply):
    def __init__(self, body: MessagesBody, reply_id: str) -> None:
        super().__init__(reply_id)
        self._omits_thinking = body.thinking is not None and body.thinking.display == "omitted"

    def snapshot(self) -> Json:
        header = {"id": self.id, "type": "message", "role": "assistant", "model": self.model}
        return {**header, "content": list(map(self._content, self.blocks)), **self._ending(), "usage": self._usage()}

    def keep_alive(self) -> list[Json]:
        return [{"type": "ping"}]

    def begin(self) -> list[Json]:
        return [{"type": "message_start", "message": self.snapshot()}]

    def open(self, block: Block) -> list[Json]:
        empty = {"signature": ""} if block.kind == "reasoning" else {}
        return [{"type": "content_block_start", "index": block.index, "content_block": self._content(block) | empty}]

    def extend(self, block: Block, text: str) -> list[Json]:
        kind, field = _DELTAS[block.kind]
        if block.kind == "reasoning" and self._omits_thinking:
            text = ""  # the event still shows that the model is at work
        return [_delta(block, {"type": kind, field: text})]

    def close(self, block: Block) -> list[Json]:
        stop = {"type": "content_block_stop", "index": block.index}
        if block.kind != "reasoning":
            return [stop]
        return [_delta(block, {"type": "signature_delta", "signature": self._content(block)["signature"]}), stop]

    def end(self) -> list[Json]:
        return [{"type": "message_delta", "delta": self._ending(), "usage": self._usage()}, {"type": "message_stop"}]

    def _content(self, block: Block) -> Json:
        if block.kind == "call":
            return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": block.arguments()}
        if block.kind == "content":
            return {"type": "text", "text": block.text}
        if self._omits_thinking:
            return {"type": "thinking", "thinking": "", "signature": signature_of(block.text)}
        # Some clients drop a thought without a signature. Nothing checks this one.
        return {"type": "thinking", "thinking": block.text, "signature": block.id}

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
