{{- with .Values.monitoring }}
{{- if .serviceMonitor.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  {{- include "sandbox-operator.extraMetadata" (dict "root" $ "labels" .serviceMonitor.labels) | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "sandbox-operator.selector" $ | nindent 6 }}
  endpoints:
    - port: metrics
      # Keep each series' namespace label, which is the environment's namespace and not the operator's.
      honorLabels: true
{{- end }}
{{- if .prometheusRule.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "sandbox-operator.extraMetadata" (dict "root" $ "labels" .prometheusRule.labels) | nindent 2 }}
spec:
  {{- $.Files.Get "monitoring/alerts.yaml" | nindent 2 }}
{{- end }}
{{- if .dashboard.enabled }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "sandbox-operator.extraMetadata" (dict "root" $ "suffix" "-dashboard" "labels" .dashboard.labels) | nindent 2 }}
data:
  sandbox-operator.json: {{ $.Files.Get "monitoring/dashboard.json" | toJson }}
{{- end }}
{{- end }}
