"""What the target says about one proposal."""

from dataclasses import dataclass

from draftwire.hidden_states import HiddenStates
from draftwire.tree import TokenTree


@dataclass(frozen=True)
class Logprob:
    token_id: int
    logprob: float
    text: bytes = b""


@dataclass(frozen=True)
class TokenLogprobs:
    chosen: Logprob
    top: tuple[Logprob, ...] = ()


@dataclass(frozen=True)
class Verdict:
    """`VerifyResult` in target.proto."""

    accepted: tuple[int, ...]
    tokens: tuple[int, ...]
    logprobs: tuple[TokenLogprobs, ...] = ()
    hidden_states: HiddenStates | None = None
    cached_tokens: int = 0
    queue_ms: float = 0.0
    compute_ms: float = 0.0
    pass_rows: int = 0
    prompt_logprobs: tuple[TokenLogprobs, ...] = ()  # from the second token; they travel ahead of the result
    tree: TokenTree | None = None  # what was verified, if the target chose that itself
    prefill_rows: int = 0
    open_sequences: int = 0  # an earlier release does not say
