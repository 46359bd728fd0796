"""The orchestrator's Prometheus metrics, named as vLLM names them."""

from draftwire.generation import Acceptance
from draftwire.process.service_metrics import Metrics
from orchestrator.round import Round


class OrchestratorMetrics(Metrics):
    def __init__(self) -> None:
        super().__init__()
        self.acceptance = Acceptance()
        self.generated_tokens = 0
        self.queue_time = self.seconds("request_queue_time", "From a choice's arrival to its start.")
        self._first_token = self.seconds("time_to_first_token", "From a choice's arrival to its first token.")
        self._between_tokens = self.seconds("inter_token_latency", "A later round's time, divided among its tokens.")
        self._latency = self.seconds("e2e_request_latency", "From a choice's arrival to its last token.")
        self._draft_time = self.seconds("spec_decode_draft_time", "The drafter's own time for a proposal.")
        self._verify_time = self.seconds("spec_decode_verify_time", "The target's own time for a later round.")
        self._network_time = self.seconds("spec_decode_network_time", "A round's time outside the two services.")
        self._rounds = self.counter("num_rounds", "All rounds, with a proposal or without.")
        self._drafts = self.counter("spec_decode_num_drafts", "Rounds that had a proposal.")
        self._draft_tokens = self.counter("spec_decode_num_draft_tokens", "Proposed tokens that were verified.")
        self._accepted = self.counter("spec_decode_num_accepted_tokens", "Proposed tokens that clients got.")
        self._by_position = self.counter("spec_decode_num_accepted_tokens_per_pos", "The same, by depth.", "position")
        self._ahead = self.counter("spec_decode_num_drafts_ahead", "Rounds during which the drafter worked ahead.")
        self._ahead_hits = self.counter("spec_decode_num_drafts_ahead_hits", "Rounds whose proposal came from that.")
        self._prompt_tokens = self.counter("prompt_tokens", "Prompt tokens.")
        self._cached_tokens = self.counter("prefix_cache_hits", "Prompt tokens that a target had cached.")
        self._generated = self.counter("generation_tokens", "Tokens that clients got.")
        self._finished = self.counter("request_success", "Choices that finished.", "finished_reason")

    def record(self, round: Round, first: bool, age_seconds: float) -> None:
        chunk, nodes = round.chunk, len(round.proposal.tree)
        self.acceptance.add_round(nodes, chunk.drafted_tokens)
        self.generated_tokens += len(chunk.token_ids)
        self._generated.inc(len(chunk.token_ids))
        self._rounds.inc()
        self._network_time.observe(round.network_ms / 1e3)
        if first:
            self._first_token.observe(age_seconds)
            self._prompt_tokens.inc(round.committed)
            self._cached_tokens.inc(round.verdict.cached_tokens)
        else:
            self._verify_time.observe(round.verdict.compute_ms / 1e3)
            for _ in chunk.token_ids:
                self._between_tokens.observe((round.draft_ms + round.verify_ms) / 1e3 / len(chunk.token_ids))
        if round.ahead:
            self._ahead.inc()
        if round.offer and round.offer.prepared:
            self._ahead_hits.inc()
        elif round.offer:
            self._draft_time.observe(round.draft_compute_ms / 1e3)
        if nodes:
            self._drafts.inc()
            self._draft_tokens.inc(nodes)
            self._accepted.inc(chunk.drafted_tokens)
            for position in range(max(round.proposal.tree.depths)):
                self._by_position.labels(position).inc(position < chunk.drafted_tokens)
        if chunk.finish:
            self._latency.observe(age_seconds)
            self._finished.labels(chunk.finish.reason).inc()
