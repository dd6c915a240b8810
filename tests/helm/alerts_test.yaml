# For `promtool test rules`. Each alert is tested in both the inactive and the firing state.
rule_files:
  - ../../charts/sandbox-operator/monitoring/alerts.yaml
tests:
  - name: a leader change does not fire, and a missing leader does
    interval: 1m
    input_series:
      - {series: 'sandbox_operator_leader{pod="a"}', values: 1x5 0x30}
      - {series: 'sandbox_operator_leader{pod="b"}', values: 0x6 1x8 stale}
    alert_rule_test:
      - {alertname: SandboxOperatorHasNoLeader, eval_time: 14m}
      - alertname: SandboxOperatorHasNoLeader
        eval_time: 25m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations: {summary: "No replica of sandbox-operator is the leader, so no work is claimed."}

  - name: an environment that stays unready across a leader change fires
    interval: 1m
    input_series:
      - {series: 'sandbox_operator_environment_ready{namespace="n",environment="e",pod="a"}', values: 1 0 0 0 stale}
      - {series: 'sandbox_operator_environment_ready{namespace="n",environment="e",pod="b"}', values: _x4 0x10}
      - {series: 'sandbox_operator_environment_ready{namespace="n",environment="fine",pod="b"}', values: 1x14}
    alert_rule_test:
      - {alertname: SandboxEnvironmentNotReady, eval_time: 4m}
      - alertname: SandboxEnvironmentNotReady
        eval_time: 7m
        exp_alerts:
          - exp_labels: {severity: critical, namespace: "n", environment: e}
            exp_annotations: {summary: n/e claims no work. Run kubectl sandbox doctor.}

  - name: one profile that stays not ready
    interval: 1m
    input_series:
      - {series: 'sandbox_operator_profile_ready{namespace="n",environment="e",profile="gpu"}', values: 1 0x10}
      - {series: 'sandbox_operator_profile_ready{namespace="n",environment="e",profile="data"}', values: 1x11}
    alert_rule_test:
      - {alertname: SandboxProfileNotReady, eval_time: 4m}
      - alertname: SandboxProfileNotReady
        eval_time: 7m
        exp_alerts:
          - exp_labels: {severity: critical, namespace: "n", environment: e, profile: gpu}
            exp_annotations: {summary: A profile of n/e claims no work. Run kubectl sandbox doctor.}

  - name: old queued work items and abandoned work items fire
    interval: 1m
    input_series:
      - {series: 'sandbox_operator_queue_oldest_seconds{namespace="n",environment="e"}', values: 0+60x30}
      - {series: 'sandbox_operator_queue_abandoned{namespace="n",environment="e"}', values: 0x4 1x25}
    alert_rule_test:
      - {alertname: SandboxQueueWaiting, eval_time: 9m}
      - alertname: SandboxQueueWaiting
        eval_time: 12m
        exp_alerts:
          - exp_labels: {severity: warning, namespace: "n", environment: e}
            exp_annotations: {summary: Work has waited 12m 0s in the queue of n/e.}
      - {alertname: SandboxWorkAbandoned, eval_time: 18m}
      - alertname: SandboxWorkAbandoned
        eval_time: 21m
        exp_alerts:
          - exp_labels: {severity: warning, namespace: "n", environment: e}
            exp_annotations: {summary: Another worker acked work items of n/e and never started them.}

  - name: the first and later failures with a reason fire, and a requested stop does not
    interval: 1m
    input_series:
      - {series: 'sandbox_operator_session_failures_total{reason="TokenRefused"}', values: _x5 1x34 2x10}
      - {series: 'sandbox_operator_session_failures_total{reason="Stopped"}', values: _x5 1+1x45}
    alert_rule_test:
      - alertname: SandboxSessionsFailing
        eval_time: 6m
        exp_alerts: &failing
          - exp_labels: {severity: warning, reason: TokenRefused}
            exp_annotations: {summary: Sessions have failed with TokenRefused.}
      - {alertname: SandboxSessionsFailing, eval_time: 30m}
      - {alertname: SandboxSessionsFailing, eval_time: 42m, exp_alerts: *failing}

  - name: an increase in the Pod start time fires
    interval: 1m
    input_series:
      - {series: 'sandbox_operator_start_seconds_bucket{stage="pod",le="81.92"}', values: 0+5x30 150x40}
      - {series: 'sandbox_operator_start_seconds_bucket{stage="pod",le="327.68"}', values: 0+5x70}
      - {series: 'sandbox_operator_start_seconds_bucket{stage="pod",le="+Inf"}', values: 0+5x70}
    alert_rule_test:
      - {alertname: SandboxStartsSlow, eval_time: 30m}
      - alertname: SandboxStartsSlow
        eval_time: 60m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: The 90th percentile of the Pod start time is above two minutes.}

  - name: a sustained API error rate fires, and sporadic errors do not
    interval: 1m
    input_series:
      - {series: 'sandbox_operator_api_errors_total{status="429"}', values: 0+6x30}
      - {series: 'sandbox_operator_api_errors_total{status="500"}', values: 0+1x30}
    alert_rule_test:
      - {alertname: SandboxApiErrors, eval_time: 8m}
      - alertname: SandboxApiErrors
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, status: "429"}
            exp_annotations: {summary: Requests to the Managed Agents API keep failing with status 429.}

  - name: invalid webhook signatures fire only while no delivery is accepted
    interval: 1m
    input_series:
      - {series: 'sandbox_operator_webhooks_total{outcome="bad_signature"}', values: 0+1x70}
      - {series: 'sandbox_operator_webhooks_total{outcome="accepted"}', values: 0+1x30 30x40}
    alert_rule_test:
      - {alertname: SandboxWebhooksRefused, eval_time: 30m}
      - alertname: SandboxWebhooksRefused
        eval_time: 65m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: Every webhook delivery is rejected. Check the signing key and the clock.}
