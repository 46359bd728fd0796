"""The parameters that decide a sequence's tokens."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypedDict

from draftwire import limits
from draftwire.errors import require, require_at_most
from draftwire.images.spans import ImageSpan, validate_spans
from draftwire.json_limits import validate_schema
from draftwire.tree import validate_tokens

SEEDS = 1 << 64
_INT32_MAX = (1 << 31) - 1
_MAX_MARKER_TOKENS = 64

CONSTRAINTS = ("json_schema", "regex", "choice", "grammar")

_RANGES = {
    "temperature": (0, 100),
    "top_k": (0, _INT32_MAX),
    "top_p": (0, 1),
    "min_p": (0, 1),
    "seed": (0, SEEDS - 1),
    "presence_penalty": (-2, 2),
    "frequency_penalty": (-2, 2),
    "repetition_penalty": (0.01, 100),
    "min_tokens": (0, _INT32_MAX),
    "logprobs": (0, limits.MAX_LOGPROBS),
    "prompt_logprobs": (0, limits.MAX_LOGPROBS),
}


class SamplingOptions(TypedDict, total=False):
    """The fields of `SamplingParams` that somebody has set. common.proto describes each."""

    temperature: float
    top_k: int
    top_p: float
    min_p: float
    seed: int
    presence_penalty: float
    frequency_penalty: float
    repetition_penalty: float
    logit_bias: Mapping[int, float]
    min_tokens: int
    logprobs: int
    json_schema: str
    strict: bool
    regex: str
    choice: Sequence[str]
    grammar: str
    allowed_token_ids: Sequence[int]


@dataclass(frozen=True)
class SamplingParams:
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int = 0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    min_tokens: int = 0
    logprobs: int | None = None
    json_schema: str | None = None
    strict: bool = True
    regex: str | None = None
    choice: Sequence[str] = ()
    grammar: str | None = None
    allowed_token_ids: Sequence[int] = ()

    @property
    def constraints(self) -> list[str]:
        """The names of those that are set."""
        return [name for name in CONSTRAINTS if getattr(self, name) not in (None, (), [])]

    @property
    def penalized(self) -> bool:
        return self.repetition_penalty != 1 or self.frequency_penalty != 0 or self.presence_penalty != 0

    def validate(self, vocab_size: int) -> None:
        validate_ranges(vars(self))
        require_at_most(limits.MAX_LOGIT_BIASES, self.logit_bias, "logit_bias")
        validate_tokens(self.logit_bias, vocab_size, "logit_bias")
        require(all(-100 <= bias <= 100 for bias in self.logit_bias.values()), "logit_bias must be from -100 to 100")
        if allowed := self.allowed_token_ids:
            require_at_most(limits.MAX_ALLOWED_TOKENS, allowed, "allowed_token_ids")
            validate_tokens((min(allowed), max(allowed)), vocab_size, "allowed_token_ids")
        if self.json_schema is not None:
            validate_schema(self.json_schema)
        require(len(self.constraints) <= 1, f"{' and '.join(self.constraints)} cannot be used together")
        for name, texts in (("regex", [self.regex]), ("choice", self.choice), ("grammar", [self.grammar])):
            size = sum(len(text.encode()) + 1 for text in texts if text is not None)
            require(size <= limits.MAX_SCHEMA_BYTES, f"the {name} is over {limits.MAX_SCHEMA_BYTES} bytes")


@dataclass(frozen=True)
class FrameSchema:
    text: str
    strict: bool


@dataclass(frozen=True)
class Frame:
    """The grammar of a whole reply, as in common.proto."""

    lark: str
    schemas: tuple[FrameSchema, ...] = ()

    def validate(self) -> None:
        require_frame_size(len(self.lark) + sum(len(schema.text) for schema in self.schemas))
        for schema in self.schemas:
            validate_schema(schema.text)


@dataclass(frozen=True)
class ThinkingBudget:
    """How long the model may think, and the tokens that mark its thinking, as in common.proto."""

    tokens: int
    begun: bool
    open: tuple[int, ...]
    close: tuple[int, ...]
    resume: tuple[int, ...] = ()
    answer: tuple[int, ...] = ()

    def validate(self, vocab_size: int) -> None:
        require(self.open and self.close, "a thinking budget needs the tokens that open and close the thinking")
        for marker in (self.open, self.close, self.resume, self.answer):
            require_at_most(_MAX_MARKER_TOKENS, marker, "a marker of the thinking", "tokens")
            validate_tokens(marker, vocab_size, "a marker of the thinking")


@dataclass(frozen=True)
class Opening:
    """All that a service needs to start a sequence or resume it: no sampler state exists that this cannot rebuild."""

    tokens: tuple[int, ...]
    prompt_length: int
    sampling: SamplingParams
    stop_token_ids: frozenset[int]
    max_length: int
    frame: Frame | None = None
    prompt_logprobs: int | None = None
    cache_salt: bytes = b""
    prediction: tuple[int, ...] = ()
    tokenizer_fingerprint: str = ""  # for a drafter: whose ids these are, if not those of its Info
    thinking_budget: ThinkingBudget | None = None
    bad_words: tuple[tuple[int, ...], ...] = ()
    images: tuple[ImageSpan, ...] = ()

    @property
    def has_grammar(self) -> bool:
        return bool(self.frame or self.sampling.constraints)

    @property
    def restricted(self) -> bool:
        """Whether the request names tokens that it allows, or words that it bans."""
        return bool(self.sampling.allowed_token_ids or self.bad_words)

    @cached_property
    def constrained(self) -> bool:
        """Whether the tokens that are allowed at a position depend on those before it."""
        return self.has_grammar or self.thinking_budget is not None

    @property
    def salt(self) -> int:
        """As a runner takes it."""
        return int.from_bytes(self.cache_salt)

    def validate(self, vocab_size: int) -> None:
        length = len(self.tokens)
        require(length, "the prompt is empty")
        require(1 <= self.prompt_length <= length, f"prompt_length must be from 1 to the {length} tokens given")
        require(length < self.max_length, f"max_length {self.max_length} leaves no room after {length} tokens")
        validate_tokens(self.tokens, vocab_size, "the prompt")
        validate_spans(self.images, self.prompt_length)
        require_at_most(limits.MAX_STOP_TOKENS, self.stop_token_ids, "stop_token_ids")
        validate_tokens(self.stop_token_ids, vocab_size, "stop_token_ids")
        self.sampling.validate(vocab_size)
        if self.frame:
            self.frame.validate()
        if self.thinking_budget:
            self.thinking_budget.validate(vocab_size)
        require(all(self.bad_words), "a bad word has no tokens")
        bad_tokens = [token for word in self.bad_words for token in word]
        require_at_most(limits.MAX_BAD_WORD_TOKENS, bad_tokens, "bad_words", "tokens")
        validate_tokens(bad_tokens, vocab_size, "bad_words")
        validate_ranges({"prompt_logprobs": self.prompt_logprobs})
        require_at_most(limits.MAX_SALT_BYTES, self.cache_salt, "cache_salt", "bytes")
        validate_tokens(self.prediction, vocab_size, "the prediction")


@dataclass(frozen=True)
class OpenedSequence:
    id: int
    opening: Opening
    metadata: Mapping[str, str] = field(default_factory=dict)


def require_frame_size(size: int) -> None:
    require(size <= limits.MAX_FRAME_BYTES, f"the grammar of the tools' calls is over {limits.MAX_FRAME_BYTES} bytes")


def validate_ranges(options: Mapping[str, Any]) -> None:
    for name, (low, high) in _RANGES.items():
        value = options.get(name)
        # Written so that NaN fails.
        require(value is None or low <= value <= high, f"{name} must be from {low} to {high}, not {value}")
