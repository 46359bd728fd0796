"""From timed requests to figures."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from orchestrator.bench.timing import Sample

PERCENTILES = (50, 90, 99)


@dataclass(frozen=True)
class Figures:
    requests: int
    tokens: int
    decode_tok_s: float  # of one stream, leaving out each request's first chunk
    prefill_tok_s: float  # prompt tokens that were not cached, over the time to the first token
    tokens_per_chunk: float  # a busy server sends several rounds in one
    first_token_ms: dict[str, float]
    ms_per_token: dict[str, float]
    tokens_per_round: float = 0.0  # after the first, if the server counts its rounds

    @classmethod
    def of(cls, samples: Sequence[Sample]) -> "Figures":
        decoding = [(s.tokens - s.first_tokens, s.last_at - s.first_at) for s in samples if s.tokens > s.first_tokens]
        decoded = sum(tokens for tokens, _ in decoding)
        counted = [sample for sample in samples if sample.rounds]
        waits = [sample.first_at - sample.started for sample in samples]
        return cls(
            len(samples),
            sum(sample.tokens for sample in samples),
            ratio(decoded, sum(seconds for _, seconds in decoding)),
            ratio(sum(sample.prompt_tokens - sample.cached_tokens for sample in samples), sum(waits)),
            ratio(decoded, sum(sample.chunks - 1 for sample in samples)),
            _percentiles([1e3 * wait for wait in waits]),
            _percentiles([1e3 * seconds / tokens for tokens, seconds in decoding]),
            ratio(sum(sample.tokens - 1 for sample in counted), sum(sample.rounds - 1 for sample in counted)),
        )


@dataclass(frozen=True)
class Level:
    """One concurrency of a sweep."""

    concurrency: int
    total_tok_s: float  # of all streams together, prefill included
    overall: Figures
    categories: dict[str, Figures]

    @classmethod
    def of(cls, concurrency: int, samples: Sequence[Sample]) -> "Level":
        seconds = max(sample.last_at for sample in samples) - min(sample.started for sample in samples)
        names = dict.fromkeys(sample.category for sample in samples)
        categories = {name: Figures.of([sample for sample in samples if sample.category == name]) for name in names}
        overall = Figures.of(samples)
        return cls(concurrency, ratio(overall.tokens, seconds), overall, categories)


def ratio(amount: float, per: float) -> float:
    return round(amount / per, 2) if per else 0.0


def _percentiles(values: list[float]) -> dict[str, float]:
    """By nearest rank."""
    ordered = sorted(values) or [0.0]
    return {f"p{percent}": round(ordered[math.ceil(percent * len(ordered) / 100) - 1], 1) for percent in PERCENTILES}
