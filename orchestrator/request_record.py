"""What the log, the metrics and the span say of a request as a whole."""

import logging
import secrets
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import grpc

from draftwire.errors import DraftwireError
from draftwire.generation import Chunk, Finish
from draftwire.process.telemetry.request_ids import REQUEST_ID, as_request_id
from draftwire.process.telemetry.spans import Attributes, Span, span
from orchestrator.choice import Round
from orchestrator.metrics import ModelMetrics, OrchestratorMetrics

log = logging.getLogger(__name__)

_MODEL = "gen_ai.response.model"


def fresh_request_id() -> str:
    return secrets.token_hex(8)


class _RequestSpan(Span):
    """Notes the model that the request went to, for counting its failure."""

    def __init__(self, inner: Span) -> None:
        super().__init__(inner.headers)
        self.model_name = ""
        self._inner = inner

    def set(self, attributes: Attributes) -> None:
        self.model_name = str(attributes.get(_MODEL, self.model_name))
        self._inner.set(attributes)


@contextmanager
def observed_request(name: str, headers: Mapping[str, Any], metrics: OrchestratorMetrics) -> Iterator[Span]:
    """For a front to put around all that it does for a request, so that each failure is counted, and only once."""
    with span("llm_request", headers) as inner:
        own = _RequestSpan(inner)
        own.set({"gen_ai.request.id": name})
        try:
            yield own
        except BaseException as error:
            cause = _cause(error)
            metrics.count_failure(own.model_name, cause)
            own.set({"error.type": cause})
            # What is wrong with a request may quote it, and a prompt is never logged.
            quotable = isinstance(error, DraftwireError) and error.http_status >= 500
            log.info("request %s ended early: %s%s", name, cause, f" ({error})" if quotable else "")
            raise


def _cause(error: BaseException) -> str:
    if isinstance(error, DraftwireError):
        return error.cause
    has_left = isinstance(error, ConnectionError | grpc.aio.BaseError) or not isinstance(error, Exception)
    return "cancelled" if has_left else "internal"


class RequestRecord:
    """Times are seconds since the request arrived. The span's names are vLLM's."""

    def __init__(self, name: str, model_name: str, metrics: ModelMetrics, span: Span | None) -> None:
        self.name = as_request_id(name) or fresh_request_id()
        self._span = span or Span()
        self._span.set({_MODEL: model_name})
        self.metadata = {REQUEST_ID: self.name, **self._span.headers}  # for the services
        self._metrics = metrics
        self._arrived = time.monotonic()
        self._finishes: list[Finish] = []
        self._started: dict[str, float] = {}  # by the choice's name
        self._first_token: dict[str, float] = {}

    def age(self) -> float:
        return time.monotonic() - self._arrived

    def choice_started(self, name: str) -> None:
        """For each of its turns, of which the first counts."""
        if name not in self._started:
            self._started[name] = self.age()
            self._metrics.queue_time.observe(self._started[name])

    def add_chunk(self, name: str, chunk: Chunk, rounds: Sequence[Round]) -> None:
        self._metrics.record_rounds(rounds)
        if name not in self._first_token:
            self._first_token[name] = self.age()
            self._metrics.record_first_token(chunk.usage, self._first_token[name])
        if chunk.finish:
            self._choice_finished(name, chunk.finish, self.age())

    def _choice_finished(self, name: str, finish: Finish, age: float) -> None:
        usage, first_token = finish.usage, self._first_token[name]
        self._finishes.append(finish)
        self._metrics.record_choice(finish, age, first_token - self._started[name], age - first_token)
        counts = usage.prompt_tokens, usage.completion_tokens, finish.acceptance.rounds, age, finish.reason
        log.info("request %s: %d prompt tokens, %d new in %d rounds, %.2f s, %s", name, *counts)

    def finished(self) -> None:
        usages = [finish.usage for finish in self._finishes]
        drafting = [finish.acceptance for finish in self._finishes]
        self._metrics.longest_choice.observe(max(usage.completion_tokens for usage in usages))
        self._span.set(
            {
                "gen_ai.request.n": len(usages),
                "gen_ai.usage.prompt_tokens": max(usage.prompt_tokens for usage in usages),
                "gen_ai.usage.completion_tokens": sum(usage.completion_tokens for usage in usages),
                "gen_ai.latency.time_in_queue": min(self._started.values()),
                "gen_ai.latency.time_to_first_token": min(self._first_token.values()),
                "gen_ai.latency.e2e": self.age(),
                "draftwire.rounds": sum(each.rounds for each in drafting),
                "draftwire.draft_tokens": sum(each.draft_tokens for each in drafting),
                "draftwire.accepted_tokens": sum(each.accepted_tokens for each in drafting),
            }
        )
