"""Log-probabilities, as common.proto describes them."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Logprob:
    token_id: int
    logprob: float
    text: bytes = b""


@dataclass(frozen=True)
class TokenLogprobs:
    chosen: Logprob
    top: tuple[Logprob, ...] = ()
