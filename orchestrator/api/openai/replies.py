"""Chunks as the replies of OpenAI's two completion routes, streamed or whole."""

import math
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import ClassVar

from draftwire.generation import Chunk, Echo, Finish, Part, Usage, calls_of, text_of
from draftwire.logprobs import Logprob, TokenLogprobs
from orchestrator.api.bodies import Body, Json, speculation_usage
from orchestrator.api.chats import call_message
from orchestrator.api.dialects import whole_choices
from orchestrator.api.openai.schemas import ChatBody

_COMPLETION_DETAILS = ("reasoning_tokens", "accepted_prediction_tokens", "rejected_prediction_tokens")


class ChoicesReply:
    """A reply that is a list of choices."""

    kinds: ClassVar[tuple[str, str]]  # whole, streamed
    prompt_at_top: ClassVar[bool]  # where vLLM puts what it says of the prompt; if not, in each choice

    def __init__(self, body: Body, reply_id: str) -> None:
        self.id = reply_id
        self._body = body
        self._header = {"object": self.kinds[body.stream], "created": int(time.time()), "model": ""}
        self._usages: dict[int, Usage] = {}
        self._finishes: list[Finish] = []

    def set_model(self, name: str) -> None:
        self._header["model"] = name

    def events(self, chunk: Chunk) -> list[Json]:
        choice, options = self._choice(chunk), self._body.stream_options
        usage = {"usage": self._usage() if options.continuous_usage_stats else None} if options.include_usage else {}
        return [{"id": self.id, **self._header, "choices": [choice], **usage, **self._about_prompt(chunk, top=True)}]

    def keep_alive(self) -> list[Json]:
        return []

    def last_events(self) -> list[Json]:
        wanted = self._body.stream_options.include_usage
        return [{"id": self.id, **self._header, "choices": [], "usage": self._usage()}] if wanted else []

    def whole(self, chunks: Sequence[Chunk]) -> Json:
        choices = list(map(self._choice, whole_choices(chunks)))
        about_prompt = self._about_prompt(chunks[0], top=True)
        return {"id": self.id, **self._header, "choices": choices, "usage": self._usage(), **about_prompt}

    def content(self, chunk: Chunk) -> Json:
        raise NotImplementedError

    def _choice(self, chunk: Chunk) -> Json:
        choice: Json = {"index": chunk.index, "finish_reason": chunk.finish.reason if chunk.finish else None}
        self._usages[chunk.index] = chunk.usage
        if chunk.finish:
            choice["seed"] = chunk.finish.seed
            self._finishes.append(chunk.finish)
        if self._body.return_token_ids:
            choice["token_ids"] = chunk.token_ids
        return choice | self._about_prompt(chunk, top=False) | self.content(chunk)

    def _about_prompt(self, chunk: Chunk, top: bool) -> Json:
        if not chunk.echo or top != self.prompt_at_top:
            return {}
        about: Json = {"prompt_token_ids": chunk.echo.token_ids} if self._body.return_token_ids else {}
        if (count := self._body.prompt_logprobs) is not None:
            about["prompt_logprobs"] = [None, *(_by_id(entry, count) for entry in chunk.echo.logprobs[1:])]
        return about

    def _usage(self) -> Json:
        # A prompt counts once, however many choices it has.
        prompts = [usage for index, usage in self._usages.items() if index % self._body.n == 0]
        prompt_tokens = sum(usage.prompt_tokens for usage in prompts)
        completion_tokens = sum(usage.completion_tokens for usage in self._usages.values())
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": prompt_tokens + completion_tokens,
            "prompt_tokens_details": {"cached_tokens": sum(usage.cached_tokens for usage in prompts)},
            "completion_tokens_details": {
                name: sum(getattr(usage, name) for usage in self._usages.values()) for name in _COMPLETION_DETAILS
            },
            **speculation_usage(self._finishes),
        }


class CompletionReply(ChoicesReply):
    kinds = ("text_completion", "text_completion")
    prompt_at_top = False

    def __init__(self, body: Body, reply_id: str) -> None:
        super().__init__(body, reply_id)
        self._echoes, self._alternatives = getattr(body, "echo", False), getattr(body, "logprobs", None)
        self._offsets: dict[int, int] = defaultdict(int)

    def content(self, chunk: Chunk) -> Json:
        echo = chunk.echo if chunk.echo and self._echoes else Echo((), "")
        entries = (*echo.logprobs, *chunk.logprobs)
        if not entries or self._alternatives is None:
            return {"text": echo.text + chunk.text, "logprobs": None}
        offsets = []
        for entry in entries:
            offsets.append(self._offsets[chunk.index])
            self._offsets[chunk.index] += sum(byte & 0xC0 != 0x80 for byte in entry.chosen.text)  # characters begun
        scored = [None if math.isnan(entry.chosen.logprob) else entry for entry in entries]
        logprobs = {
            "tokens": [_spelling(entry.chosen) for entry in entries],
            "token_logprobs": [entry and entry.chosen.logprob for entry in scored],
            "top_logprobs": [entry and _by_spelling(entry, self._alternatives) for entry in scored],
            "text_offset": offsets,
        }
        return {"text": echo.text + chunk.text, "logprobs": logprobs}


class ChatReply(ChoicesReply):
    kinds = ("chat.completion", "chat.completion.chunk")
    prompt_at_top = True

    def __init__(self, body: ChatBody, reply_id: str) -> None:
        super().__init__(body, reply_id)
        self._has_tools, self._shows_reasoning = bool(body.tools), body.include_reasoning
        self._calls: Counter[int] = Counter()  # so far, by choice; a choice that has begun has an entry

    def events(self, chunk: Chunk) -> list[Json]:
        """The `openai` package sees that a call is done only if what follows it has an event to itself."""
        if not any(part.kind in ("call", "arguments") for part in chunk.parts):
            return super().events(chunk)
        return [event for piece in _apart(chunk) for event in ChoicesReply.events(self, piece)]

    def content(self, chunk: Chunk) -> Json:
        message: Json = {} if chunk.index in self._calls else {"role": "assistant"}
        self._calls[chunk.index] += sum(part.kind == "call" for part in chunk.parts)
        if self._body.stream:
            calls = [self._call_delta(part, chunk.index) for part in chunk.parts if part.kind in ("call", "arguments")]
        else:
            calls = [call_message(call.id, call.name, call.arguments) for call in calls_of(chunk.parts)]
        message["content"] = chunk.text or (None if calls or (self._body.stream and self._has_tools) else "")
        if calls:
            message["tool_calls"] = calls
        if self._shows_reasoning and (reasoning := text_of(chunk.parts, "reasoning")):
            message |= {"reasoning": reasoning, "reasoning_content": reasoning}  # clients read one or the other
        entries = [
            {**_described(entry.chosen), "top_logprobs": list(map(_described, entry.top))} for entry in chunk.logprobs
        ]
        content = {
            "delta" if self._body.stream else "message": message,
            "logprobs": {"content": entries} if entries else None,
        }
        called = self._calls[chunk.index] and chunk.finish and chunk.finish.reason == "stop"
        return {**content, "finish_reason": "tool_calls"} if called else content

    def _call_delta(self, part: Part, choice: int) -> Json:
        delta = (
            call_message(part.call_id, part.text, "") if part.kind == "call" else {"function": {"arguments": part.text}}
        )
        return {"index": self._calls[choice] - 1, **delta}


def _apart(chunk: Chunk) -> Iterator[Chunk]:
    """A chunk for each part, the first with the tokens, and one for the finish."""
    rest = replace(chunk, finish=None)
    for part in chunk.parts:
        yield replace(rest, text=text_of([part], "content"), parts=(part,))
        rest = Chunk(chunk.index, "", (), usage=chunk.usage)
    if chunk.finish:
        yield replace(rest, finish=chunk.finish)


def _spelling(entry: Logprob) -> str:
    try:
        return entry.text.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in entry.text)


def _described(entry: Logprob) -> Json:
    return {"token": _spelling(entry), "logprob": entry.logprob, "bytes": list(entry.text)}


def _by_spelling(entry: TokenLogprobs, alternatives: int) -> Json:
    return {_spelling(each): each.logprob for each in (*entry.top[:alternatives], entry.chosen)}


def _by_id(entry: TokenLogprobs, alternatives: int) -> Json:
    ranks = {each.token_id: rank for rank, each in enumerate(entry.top, 1)}
    return {
        str(each.token_id): {
            "logprob": each.logprob,
            "rank": ranks.get(each.token_id),
            "decoded_token": _spelling(each),
        }
        for each in (entry.chosen, *entry.top[:alternatives])
    }
