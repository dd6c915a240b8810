# A Prometheus rule file. docs/observability.md describes the response to each alert.
groups:
  - name: sandbox-operator
    rules:
      - alert: SandboxOperatorHasNoLeader
        expr: absent(sandbox_operator_leader == 1)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No replica of sandbox-operator is the leader, so no work is claimed.

      - alert: SandboxEnvironmentNotReady
        expr: max by (namespace, environment) (sandbox_operator_environment_ready) == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.environment }} claims no work. Run kubectl sandbox doctor."

      - alert: SandboxProfileNotReady
        expr: max by (namespace, environment, profile) (sandbox_operator_profile_ready) == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "A profile of {{ $labels.namespace }}/{{ $labels.environment }} claims no work. Run kubectl sandbox doctor."

      - alert: SandboxQueueWaiting
        expr: max by (namespace, environment) (sandbox_operator_queue_oldest_seconds) > 300
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Work has waited {{ $value | humanizeDuration }} in the queue of {{ $labels.namespace }}/{{ $labels.environment }}."

      - alert: SandboxWorkAbandoned
        expr: max by (namespace, environment) (sandbox_operator_queue_abandoned) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Another worker acked work items of {{ $labels.namespace }}/{{ $labels.environment }} and never started them."

      # The series of a new reason starts at 1, which increase() does not count. The `or` clause matches new series.
      - alert: SandboxSessionsFailing
        expr: |
          sum by (reason) (
            increase(sandbox_operator_session_failures_total{reason!="Stopped"}[15m]) > 0
            or (sandbox_operator_session_failures_total{reason!="Stopped"} unless sandbox_operator_session_failures_total offset 15m)
          ) > 0
        labels: {severity: warning}
        annotations:
          summary: "Sessions have failed with {{ $labels.reason }}."

      - alert: SandboxStartsSlow
        expr: |
          histogram_quantile(0.9, sum by (le) (rate(sandbox_operator_start_seconds_bucket{stage="pod"}[15m]))) > 120
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The 90th percentile of the Pod start time is above two minutes.

      - alert: SandboxApiErrors
        expr: sum by (status) (rate(sandbox_operator_api_errors_total[5m])) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Requests to the Managed Agents API keep failing with status {{ $labels.status }}."

      - alert: SandboxWebhooksRefused
        expr: |
          sum(rate(sandbox_operator_webhooks_total{outcome=~"bad_signature|stale|no_key"}[15m])) > 0
          unless sum(rate(sandbox_operator_webhooks_total{outcome=~"accepted|ignored"}[15m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Every webhook delivery is rejected. Check the signing key and the clock.
