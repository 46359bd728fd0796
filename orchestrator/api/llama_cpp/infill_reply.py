"""Chunks as the reply of llama.cpp's /infill, streamed or whole."""

import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from draftwire.generation import Chunk, Finish
from orchestrator.api.bodies import Json
from orchestrator.api.dialects import whole_choices
from orchestrator.api.llama_cpp.infill_request import InfillBody


class InfillReply:
    def __init__(self, body: InfillBody, reply_id: str) -> None:
        self.id = reply_id
        self._body = body
        self._model = ""
        self._started = time.monotonic()
        self._first_seen: dict[int, float] = {}  # by choice

    def set_model(self, name: str) -> None:
        self._model = name

    def events(self, chunk: Chunk) -> list[Json]:
        """The last event has no text of its own, as in llama.cpp."""
        self._first_seen.setdefault(chunk.index, chunk.seen_at)
        events = [_piece(chunk)]
        if chunk.finish:
            events.append(self._final(replace(chunk, text="", token_ids=())))
        return events

    def keep_alive(self) -> list[Json]:
        return []

    def last_events(self) -> list[Json]:
        return []

    def whole(self, chunks: Sequence[Chunk]) -> Json | list[Json]:
        for chunk in chunks:
            self._first_seen.setdefault(chunk.index, chunk.seen_at)
        choices = list(map(self._final, whole_choices(chunks)))
        return choices if len(choices) > 1 else choices[0]

    def _final(self, chunk: Chunk) -> Json:
        finish = chunk.finish
        assert finish
        reply = _piece(chunk) | {
            "tokens": chunk.token_ids if self._body.return_tokens else [],
            "stop": True,
            "model": self._model,
            "generation_settings": {"seed": finish.seed},
            "truncated": finish.context_full,
            "stop_type": _stop_type(finish),
            "stopping_word": finish.stop_string,
            "tokens_cached": finish.usage.cached_tokens,
            "timings": self._timings(chunk, finish),
        }
        return _only(self._body.response_fields, reply) if self._body.response_fields else reply

    def _timings(self, chunk: Chunk, finish: Finish) -> Json:
        usage, first_seen = finish.usage, self._first_seen[chunk.index]
        return {
            "cache_n": usage.cached_tokens,
            **_speed("prompt", usage.prompt_tokens - usage.cached_tokens, first_seen - self._started),
            **_speed("predicted", usage.completion_tokens, chunk.seen_at - first_seen),
            "draft_n": finish.acceptance.draft_tokens,
            "draft_n_accepted": finish.acceptance.accepted_tokens,
        }


def _piece(chunk: Chunk) -> Json:
    counts = {"tokens_predicted": chunk.usage.completion_tokens, "tokens_evaluated": chunk.usage.prompt_tokens}
    return {"index": chunk.index, "content": chunk.text, "tokens": chunk.token_ids, "stop": False, **counts}


def _stop_type(finish: Finish) -> str:
    if finish.reason == "length":
        return "limit"
    return "word" if finish.stop_string else "eos"


def _speed(stage: str, tokens: int, seconds: float) -> Json:
    return {
        f"{stage}_n": tokens,
        f"{stage}_ms": 1e3 * seconds,
        f"{stage}_per_token_ms": 1e3 * seconds / max(tokens, 1),
        f"{stage}_per_second": tokens / seconds if seconds else 0.0,
    }


def _only(paths: Sequence[str], reply: Json) -> Json:
    """Each under its whole path, such as `timings/prompt_n`. One that leads nowhere is left out."""
    chosen = {}
    for path in paths:
        value: Any = reply
        for name in path.split("/"):
            value = value.get(name) if isinstance(value, dict) else None
        if value is not None:
            chosen[path] = value
    return chosen
