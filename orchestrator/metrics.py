"""The orchestrator's Prometheus metrics, named as vLLM names them."""

from collections.abc import Callable, Sequence
from itertools import product
from typing import get_args

from prometheus_client import CollectorRegistry, Metric, ProcessCollector
from prometheus_client.registry import Collector

from draftwire.errors import CAUSES
from draftwire.generation import Acceptance, Finish, FinishReason, ReplicaState, ServerInfo, Usage
from draftwire.info import Load
from draftwire.limits import MAX_TREE_NODES
from draftwire.process.service_metrics import Metrics, Reading
from draftwire.verification import PassResult
from orchestrator.choice import Round
from orchestrator.rounds.timing import RoundTime

_TOKENS = tuple(digit * 10**power for power in range(6) for digit in (1, 2, 5))


class OrchestratorMetrics(Collector):
    """Each model's, under its name."""

    def __init__(self, names: Callable[[], list[str]], describe: Callable[[str], ServerInfo]) -> None:
        self._names = names
        self._describe = describe
        self._by_model: dict[str, ModelMetrics] = {}
        self._unrouted = FailureMetrics("")
        self.registry = CollectorRegistry()
        self.registry.register(self)
        ProcessCollector(registry=self.registry)

    def of(self, name: str) -> "ModelMetrics":
        if name not in self._by_model:
            self._by_model[name] = ModelMetrics(name, lambda: self._describe(name))
        return self._by_model[name]

    def count_failure(self, name: str, cause: str) -> None:
        """A request that failed before it had a model counts for the only one, and among several for none."""
        names = [name] if name else self._names()
        metrics = self.of(names[0]) if len(names) == 1 else self._unrouted
        metrics.failed.labels(cause).inc()

    def collect(self) -> list[Metric]:
        parts: list[Metrics] = [self.of(name) for name in self._names()]
        if len(parts) > 1:
            parts.append(self._unrouted)
        families: dict[str, Metric] = {}
        for family in (family for part in parts for family in part.collect()):
            if families.setdefault(family.name, family) is not family:
                families[family.name].samples += family.samples
        return list(families.values())


class FailureMetrics(Metrics):
    def __init__(self, name: str) -> None:
        super().__init__()
        self.model_name = lambda: name
        self.failed = self.counter("request_failure", "Requests that did not finish.", "cause")
        # Prometheus sees no increase in a series that begins at 1.
        for cause in CAUSES:
            self.failed.labels(cause)


class ModelMetrics(FailureMetrics):
    def __init__(self, name: str, info: Callable[[], ServerInfo]) -> None:
        super().__init__(name)
        self._measure_rounds()
        self._measure_requests()
        self._watch(info)

    def _measure_rounds(self) -> None:
        self.acceptance = counts = Acceptance()
        self.generated_tokens = 0
        self._rounds_by_accepted = [0] * (MAX_TREE_NODES + 1)
        self.total("generation_tokens", "Tokens that clients got.", lambda: self.generated_tokens)
        self.total("num_rounds", "All rounds, with a proposal or without.", lambda: counts.rounds)
        self.total("spec_decode_num_drafts", "Rounds that had a proposal.", lambda: counts.drafts)
        self.total("spec_decode_num_draft_tokens", "Proposed tokens that were verified.", lambda: counts.draft_tokens)
        self.total("spec_decode_num_accepted_tokens", "Those that clients got.", lambda: counts.accepted_tokens)
        self.total("spec_decode_num_accepted_tokens_per_pos", "The same, by depth.", self._by_position, "position")
        self._ahead = self.counter("spec_decode_num_drafts_ahead", "Rounds during which the drafter worked ahead.")
        self._ahead_hits = self.counter("spec_decode_num_drafts_ahead_hits", "Rounds whose proposal came from that.")
        self._between_tokens = self.seconds("inter_token_latency", "A later round's time, divided among its tokens.")
        self._draft_time = self.seconds("spec_decode_draft_time", "The drafter's own time for a proposal.")
        self._verify_time = self.seconds("spec_decode_verify_time", "The target's own time for a later round.")
        self._network_time = self.seconds("spec_decode_network_time", "A round's time outside the two services.")

    def _measure_requests(self) -> None:
        self.queue_time = self.seconds("request_queue_time", "From a choice's arrival to its start.")
        self._first_token = self.seconds("time_to_first_token", "From a choice's arrival to its first token.")
        self._latency = self.seconds("e2e_request_latency", "From a choice's arrival to its last token.")
        self._prefill_time = self.seconds("request_prefill_time", "From a choice's start to its first token.")
        self._decode_time = self.seconds("request_decode_time", "From a choice's first token to its last.")
        self._inference_time = self.seconds("request_inference_time", "From a choice's start to its last token.")
        self._token_time = self.seconds("request_time_per_output_token", "A choice's decode time, for each token.")
        self._prompt_length = self.histogram("request_prompt_tokens", "A choice's prompt tokens.", _TOKENS)
        self._output_length = self.histogram("request_generation_tokens", "A choice's new tokens.", _TOKENS)
        self.longest_choice = self.histogram("request_max_num_generation_tokens", "A request's longest.", _TOKENS)
        self._prompt_tokens = self.counter("prompt_tokens", "Prompt tokens.")
        self.total("prefix_cache_queries", "Prompt tokens that were looked up.", lambda: self._prompt_tokens.value)
        self._cached_tokens = self.counter("prefix_cache_hits", "Prompt tokens that a target had cached.")
        self._finished = self.counter("request_success", "Choices that finished.", "finished_reason")
        for reason in get_args(FinishReason):
            self._finished.labels(reason)

    def _watch(self, info: Callable[[], ServerInfo]) -> None:
        """Add the metrics that are read from the orchestrator's state."""

        def failovers() -> Reading:
            now = info()
            return {("target",): now.target_failovers, ("draft",): now.draft_failovers}

        def target_load() -> Load:
            loads = [replica.load for replica in info().targets if replica.state in ("serving", "draining")]
            return Load(0, sum(load.cache_tokens for load in loads), sum(load.free_cache_tokens for load in loads))

        self.gauge("num_requests_running", "Choices being generated.", lambda: info().running)
        self.gauge("num_requests_waiting", "Choices in the queue.", lambda: info().waiting)
        self.gauge("spec_decode_estimated_speedup", "The planner's, over plain decoding.", lambda: info().speedup)
        self.gauge("spec_decode_resting", "1 while rounds have no proposal.", lambda: bool(info().resting))
        self.gauge("num_replicas", "Replicas of each service.", lambda: _by_state(info()), "role", "state")
        self.total("failovers", "Streams that lost their replica.", failovers, "role")
        self.cache_gauge(target_load)

    def record_pass(self, result: PassResult, times: RoundTime) -> None:
        """Each time counts once for each sequence in the pass."""
        sequences, firsts = len(result.tokens), len(result.cached_tokens)
        self._network_time.observe(times.network_ms / 1e3, sequences)
        if later := sequences - firsts:
            tokens = sum(map(len, result.tokens)) - firsts
            self._verify_time.observe(times.target_ms / 1e3, later)
            self._between_tokens.observe((times.draft_ms + times.verify_ms) / 1e3 * later / tokens, tokens)
            if times.drafter_ms:
                self._draft_time.observe(times.drafter_ms / 1e3, later)
        if times.drafted_ahead:
            self._ahead.value += later
            self._ahead_hits.value += int(result.verified.trees.counts.astype(bool).sum())

    def record_rounds(self, rounds: Sequence[Round]) -> None:
        for round in rounds:
            self.acceptance.add_round(round.proposed, round.drafted)
            self._rounds_by_accepted[round.drafted] += 1
            self.generated_tokens += len(round.tokens)

    def record_first_token(self, usage: Usage, age_seconds: float) -> None:
        self._first_token.observe(age_seconds)
        self._prompt_tokens.value += usage.prompt_tokens
        self._cached_tokens.value += usage.cached_tokens

    def record_choice(self, finish: Finish, age_seconds: float, prefill_seconds: float, decode_seconds: float) -> None:
        usage = finish.usage
        self._latency.observe(age_seconds)
        self._finished.labels(finish.reason).inc()
        self._prompt_length.observe(usage.prompt_tokens)
        self._output_length.observe(usage.completion_tokens)
        self._prefill_time.observe(prefill_seconds)
        self._decode_time.observe(decode_seconds)
        self._inference_time.observe(prefill_seconds + decode_seconds)
        if usage.completion_tokens > 1:
            self._token_time.observe(decode_seconds / (usage.completion_tokens - 1))

    def accepted_by_position(self) -> tuple[int, ...]:
        counts = self._rounds_by_accepted
        deepest = max((accepted for accepted, rounds in enumerate(counts) if rounds), default=0)
        return tuple(sum(counts[position + 1 :]) for position in range(deepest))

    def _by_position(self) -> Reading:
        return {(str(position),): count for position, count in enumerate(self.accepted_by_position() or [0])}


def _by_state(info: ServerInfo) -> Reading:
    states = {"target": [each.state for each in info.targets], "draft": [each.state for each in info.drafters]}
    return {(role, state): states[role].count(state) for role, state in product(states, get_args(ReplicaState))}
