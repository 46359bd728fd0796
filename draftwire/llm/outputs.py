"""Results and metrics, with vLLM's fields."""

from collections.abc import Sequence
from dataclasses import dataclass

from draftwire.client import Completion
from draftwire.generation import Acceptance, Chunk, FinishReason, Request, ServerInfo
from draftwire.logprobs import TokenLogprobs


@dataclass
class Logprob:
    logprob: float
    rank: int | None  # from 1; None for a token that is not among the alternatives
    decoded_token: str


@dataclass
class CompletionOutput:
    index: int
    text: str
    token_ids: list[int]
    cumulative_logprob: float | None
    logprobs: list[dict[int, Logprob]] | None
    finish_reason: FinishReason
    stop_reason: str | int | None  # the request's own stop string or token, if one ended it
    # These two are not vLLM's.
    seed: int
    acceptance: Acceptance

    def finished(self) -> bool:
        return True


@dataclass
class RequestOutput:
    request_id: str
    prompt: str | None  # None if it was given as token ids
    prompt_token_ids: list[int]
    prompt_logprobs: list[dict[int, Logprob] | None] | None
    outputs: list[CompletionOutput]
    num_cached_tokens: int
    finished: bool = True
    metrics: None = None  # as vLLM has it by default


@dataclass
class Metric:
    name: str
    labels: dict[str, str]


@dataclass
class Counter(Metric):
    value: int


@dataclass
class Gauge(Metric):
    value: float


@dataclass
class Vector(Metric):
    values: list[int]


def request_output(request_id: str, request: Request, chunks: Sequence[Chunk]) -> RequestOutput:
    choices = [Completion.join(chunks, index) for index in range(request.n)]
    first = choices[0]
    prompt_logprobs: list[dict[int, Logprob] | None] | None = None
    if request.prompt_logprobs is not None:
        prompt_logprobs = [None, *map(_by_token, first.prompt_logprobs[1:])]
    return RequestOutput(
        request_id=request_id,
        prompt=None if isinstance(request.prompt, list) else first.prompt,
        prompt_token_ids=first.prompt_token_ids,
        prompt_logprobs=prompt_logprobs,
        outputs=[_completion_output(index, choice, request) for index, choice in enumerate(choices)],
        num_cached_tokens=first.finish.usage.cached_tokens,
    )


def metrics_of(info: ServerInfo) -> list[Metric]:
    labels, drafting = {"model_name": info.model.name}, info.acceptance
    return [
        Counter("vllm:generation_tokens", labels, info.generated_tokens),
        Counter("vllm:spec_decode_num_drafts", labels, drafting.drafts),
        Counter("vllm:spec_decode_num_draft_tokens", labels, drafting.draft_tokens),
        Counter("vllm:spec_decode_num_accepted_tokens", labels, drafting.accepted_tokens),
        Vector("vllm:spec_decode_num_accepted_tokens_per_pos", labels, list(info.accepted_by_position)),
        Gauge("vllm:num_requests_running", labels, info.running),
        Gauge("vllm:num_requests_waiting", labels, info.waiting),
    ]


def _completion_output(index: int, choice: Completion, request: Request) -> CompletionOutput:
    scored = "logprobs" in request.sampling
    return CompletionOutput(
        index=index,
        text=choice.text,
        token_ids=choice.token_ids,
        cumulative_logprob=sum(entry.chosen.logprob for entry in choice.logprobs) if scored else None,
        logprobs=list(map(_by_token, choice.logprobs)) if scored else None,
        finish_reason=choice.finish.reason,
        stop_reason=_stop_reason(choice, request),
        seed=choice.finish.seed,
        acceptance=choice.finish.acceptance,
    )


def _stop_reason(choice: Completion, request: Request) -> str | int | None:
    if choice.token_ids and choice.token_ids[-1] in request.stop_token_ids:
        return choice.token_ids[-1]
    return choice.finish.stop_string or None


def _by_token(entry: TokenLogprobs) -> dict[int, Logprob]:
    """The chosen token comes first."""
    ranks = {each.token_id: rank for rank, each in enumerate(entry.top, 1)}
    return {
        each.token_id: Logprob(each.logprob, ranks.get(each.token_id), each.text.decode(errors="replace"))
        for each in (entry.chosen, *entry.top)
    }
