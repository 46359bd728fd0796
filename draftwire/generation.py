"""What a client asks for and receives. generation.proto describes each field."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from draftwire.info import Load, ModelInfo
from draftwire.sampling import SamplingOptions
from draftwire.verdict import TokenLogprobs


@dataclass(frozen=True)
class Chat:
    """A conversation. Each message has a `role` and a `content`."""

    messages: Sequence[Mapping[str, Any]]
    template_kwargs: Mapping[str, Any] = field(default_factory=dict)


Prompt = str | Chat | Sequence[int]


@dataclass(frozen=True)
class Request:
    prompt: Prompt
    sampling: SamplingOptions = field(default_factory=lambda: SamplingOptions())
    max_tokens: int | None = None
    stop: Sequence[str] = ()
    stop_token_ids: Sequence[int] = ()
    ignore_eos: bool = False
    n: int = 1


@dataclass(frozen=True)
class Usage:
    prompt_tokens: int = 0
    completion_tokens: int = 0
    cached_tokens: int = 0


@dataclass
class Acceptance:
    rounds: int = 0
    drafts: int = 0
    draft_tokens: int = 0
    accepted_tokens: int = 0

    def add_round(self, proposed: int, accepted: int) -> None:
        self.rounds += 1
        self.drafts += proposed > 0
        self.draft_tokens += proposed
        self.accepted_tokens += accepted


FinishReason = Literal["stop", "length"]


@dataclass(frozen=True)
class Finish:
    reason: FinishReason
    seed: int
    usage: Usage
    acceptance: Acceptance


@dataclass(frozen=True)
class Chunk:
    """One round's output for choice `index`. Its last chunk has a `finish`."""

    index: int
    text: str
    token_ids: tuple[int, ...]
    logprobs: tuple[TokenLogprobs, ...] = ()
    drafted_tokens: int = 0
    drafted_characters: int = 0
    finish: Finish | None = None
    usage: Usage = Usage()


@dataclass(frozen=True)
class ReplicaInfo:
    address: str
    problem: str
    model: ModelInfo
    load: Load


@dataclass(frozen=True)
class ServerInfo:
    model: ModelInfo
    has_chat_template: bool
    targets: tuple[ReplicaInfo, ...]
    drafters: tuple[ReplicaInfo, ...]
    running: int
    waiting: int
    acceptance: Acceptance
    generated_tokens: int = 0
