# Prometheus' alert rules for a fleet.
groups:
  - name: lorakeet
    rules:
      - alert: LorakeetIsDown
        expr: absent(lorakeet_replicas > 0)
        for: 2m
        labels: {severity: critical}
        annotations: {summary: No server has a replica that takes requests.}
      - alert: LorakeetServerHasNoReplica
        expr: lorakeet_replicas == 0
        for: 30m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.instance }} has no executor that takes requests."}
      - alert: LorakeetExecutorsKeepRestarting
        expr: increase(lorakeet_executor_restarts_total[15m]) > 3
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.instance }} keeps losing executors. Its log has the cause."}
      - alert: LorakeetRegistryIsUnreachable
        expr: lorakeet_registry_reachable == 0
        for: 2m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.instance }} serves only the adapters that it holds, and refuses changes."}
      - alert: LorakeetCallsFail
        expr: >-
          sum(rate(lorakeet_requests_total{status=~"INTERNAL|UNAVAILABLE|RESOURCE_EXHAUSTED"}[5m]))
          / sum(rate(lorakeet_requests_total[5m])) > 0.05
        for: 5m
        labels: {severity: critical}
        annotations: {summary: Over 5% of calls fail for a cause that is not the caller's.}
      - alert: LorakeetVersionFails
        expr: >-
          sum by (adapter, version) (rate(lorakeet_adapter_errors_total{adapter!="(unknown)"}[10m]))
          / sum by (adapter, version) (rate(lorakeet_adapter_requests_total[10m])) > 0.2
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "Over 20% of the calls for {{ $labels.adapter }}@{{ $labels.version }} fail."}
      - alert: LorakeetFirstTokensAreSlow
        expr: histogram_quantile(0.95, sum by (le) (rate(lorakeet_time_to_first_token_seconds_bucket[5m]))) > 5
        for: 10m
        labels: {severity: warning}
        annotations: {summary: One request in twenty waits over 5 seconds for its first token.}
      - alert: LorakeetKvCacheIsShort
        expr: rate(lorakeet_preemptions_total[5m]) > 1 and lorakeet_kv_pages_in_use / lorakeet_kv_pages > 0.9
        for: 15m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.instance }} keeps preempting requests. Raise --kv-memory, or add servers."}
