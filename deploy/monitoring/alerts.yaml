# The thresholds for latency and the queue are starting points: set them to what your users need.
groups:
  - name: draftwire
    rules:
      - alert: DraftwireNoOrchestrator
        expr: absent(up{job="draftwire-orchestrator"} == 1)
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: No orchestrator can be scraped. It is down, or Prometheus lacks its API key.

      - alert: DraftwireNoTarget
        expr: draftwire:num_replicas{role="target", state="serving"} == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} has no target, and refuses every request. `draftwire status` says why."

      - alert: DraftwireRequestsFailing
        expr: |
          sum by (model_name, cause) (
            increase(draftwire:request_failure_total{cause=~"unavailable|overloaded|internal|fatal_request"}[5m])
          ) > 0
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "Requests have failed on the server's side: {{ $labels.cause }}."

      - alert: DraftwireReplicaOutOfUse
        expr: draftwire:num_replicas{state=~"unavailable|refused"} > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "A {{ $labels.role }} replica is {{ $labels.state }}. `draftwire status` says why."

      - alert: DraftwireFailover
        expr: sum by (model_name, role) (increase(draftwire:failovers_total[10m])) > 0
        labels: {severity: info}
        annotations:
          summary: "Streams have lost a {{ $labels.role }} replica. The orchestrator's log names it."

      - alert: DraftwireDraftingRests
        # Without the second half, it would also fire where no drafter is configured.
        expr: |
          draftwire:spec_decode_resting == 1
          and on (job, instance) draftwire:num_replicas{role="draft", state="serving"} > 0
        for: 1h
        labels: {severity: info}
        annotations:
          summary: "Drafting has rested on {{ $labels.instance }} for an hour. `draftwire status` says why."

      - alert: DraftwireQueueing
        expr: draftwire:num_requests_waiting > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Requests wait for their turn on {{ $labels.instance }}. Raise --max-num-seqs, or add a target."

      - alert: DraftwireCacheFull
        expr: draftwire:kv_cache_usage_perc{job="draftwire-target"} > 0.95
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The cache of {{ $labels.instance }} is full. Raise --kv-cache-memory-bytes, or add a target."

      - alert: DraftwireSlowFirstToken
        expr: |
          histogram_quantile(0.9, sum by (model_name, le) (rate(draftwire:time_to_first_token_seconds_bucket[5m]))) > 20
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: One request in ten waits over 20 seconds for its first token.
