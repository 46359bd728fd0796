"""Chunks as OpenAI's replies, streamed or whole."""

import secrets
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar

from draftwire.generation import Chunk, Usage
from draftwire.verdict import Logprob
from orchestrator.api.openai.messages import callable_functions
from orchestrator.api.openai.schemas import Body, ChatBody
from orchestrator.api.openai.tool_calls import ToolCallReader

Json = dict[str, Any]


class Reply:
    """Feed it every chunk: through `events` when streaming, or all at once through `whole`."""

    id_prefix: ClassVar[str]
    kinds: ClassVar[tuple[str, str]]  # whole, streamed

    def __init__(self, body: Body, model: str) -> None:
        self.id = f"{self.id_prefix}-{secrets.token_hex(12)}"
        self._body = body
        self._header = {"id": self.id, "object": self.kinds[body.stream], "created": int(time.time()), "model": model}
        self._prompts: dict[int, Usage] = {}
        self._completion_tokens = 0

    def set_model(self, name: str) -> None:
        self._header["model"] = name

    def events(self, chunk: Chunk) -> list[Json]:
        choice, options = self._choice(chunk), self._body.stream_options
        usage = {"usage": self._usage() if options.continuous_usage_stats else None} if options.include_usage else {}
        return [{**self._header, "choices": [choice], **usage}]

    def last_events(self) -> list[Json]:
        wanted = self._body.stream_options.include_usage
        return [{**self._header, "choices": [], "usage": self._usage()}] if wanted else []

    def whole(self, chunks: Sequence[Chunk]) -> Json:
        parts: dict[int, list[Chunk]] = defaultdict(list)
        for chunk in chunks:
            parts[chunk.index].append(chunk)
        choices = [self._choice(_joined(parts[index])) for index in sorted(parts)]
        return {**self._header, "choices": choices, "usage": self._usage()}

    def content(self, chunk: Chunk) -> Json:
        raise NotImplementedError

    def _choice(self, chunk: Chunk) -> Json:
        choice: Json = {"index": chunk.index, "finish_reason": chunk.finish.reason if chunk.finish else None}
        self._completion_tokens += len(chunk.token_ids)
        if chunk.finish:
            choice["seed"] = chunk.finish.seed
        if chunk.index % self._body.n == 0:  # a prompt counts once, however many choices it has
            self._prompts[chunk.index] = chunk.usage
        if self._body.return_token_ids:
            choice["token_ids"] = chunk.token_ids
        return choice | self.content(chunk)

    def _usage(self) -> Json:
        prompt_tokens = sum(usage.prompt_tokens for usage in self._prompts.values())
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": self._completion_tokens,
            "total_tokens": prompt_tokens + self._completion_tokens,
            "prompt_tokens_details": {"cached_tokens": sum(usage.cached_tokens for usage in self._prompts.values())},
        }


class CompletionReply(Reply):
    id_prefix = "cmpl"
    kinds = ("text_completion", "text_completion")

    def __init__(self, body: Body, model: str) -> None:
        super().__init__(body, model)
        self._offsets: dict[int, int] = defaultdict(int)

    def content(self, chunk: Chunk) -> Json:
        if not chunk.logprobs:
            return {"text": chunk.text, "logprobs": None}
        tokens, offsets = [_spelling(entry.chosen) for entry in chunk.logprobs], []
        for entry in chunk.logprobs:
            offsets.append(self._offsets[chunk.index])
            self._offsets[chunk.index] += sum(byte & 0xC0 != 0x80 for byte in entry.chosen.text)  # characters begun
        logprobs = {
            "tokens": tokens,
            "token_logprobs": [entry.chosen.logprob for entry in chunk.logprobs],
            "top_logprobs": [
                {_spelling(top): top.logprob for top in (*entry.top, entry.chosen)} for entry in chunk.logprobs
            ],
            "text_offset": offsets,
        }
        return {"text": chunk.text, "logprobs": logprobs}


class ChatReply(Reply):
    id_prefix = "chatcmpl"
    kinds = ("chat.completion", "chat.completion.chunk")

    def __init__(self, body: ChatBody, model: str) -> None:
        super().__init__(body, model)
        self._functions = [function.name for function in callable_functions(body)]
        self._most_calls = float("inf") if body.parallel_tool_calls else 1
        self._readers: dict[int, ToolCallReader] = {}

    def content(self, chunk: Chunk) -> Json:
        message: Json = {"content": chunk.text}
        if chunk.index not in self._readers:
            self._readers[chunk.index] = ToolCallReader(self._functions, self._most_calls)
            message["role"] = "assistant"
        reader = self._readers[chunk.index]
        if self._functions:
            message |= self._with_calls(chunk, reader)
        entries = [
            {**_described(entry.chosen), "top_logprobs": list(map(_described, entry.top))} for entry in chunk.logprobs
        ]
        content = {
            "delta" if self._body.stream else "message": message,
            "logprobs": {"content": entries} if entries else None,
        }
        called = reader.count and chunk.finish and chunk.finish.reason == "stop"
        return {**content, "finish_reason": "tool_calls"} if called else content

    def _with_calls(self, chunk: Chunk, reader: ToolCallReader) -> Json:
        text, calls = reader.push(chunk.text, last=chunk.finish is not None)
        if not calls:
            return {"content": text}
        described = [
            {"id": f"call_{secrets.token_hex(12)}", "type": "function", "function": vars(call)}
            | ({"index": index} if self._body.stream else {})
            for index, call in enumerate(calls, reader.count - len(calls))
        ]
        return {"content": text or None, "tool_calls": described}


def _joined(chunks: Sequence[Chunk]) -> Chunk:
    return replace(
        chunks[-1],
        text="".join(chunk.text for chunk in chunks),
        token_ids=tuple(token for chunk in chunks for token in chunk.token_ids),
        logprobs=tuple(entry for chunk in chunks for entry in chunk.logprobs),
    )


def _spelling(entry: Logprob) -> str:
    try:
        return entry.text.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in entry.text)


def _described(entry: Logprob) -> Json:
    return {"token": _spelling(entry), "logprob": entry.logprob, "bytes": list(entry.text)}
