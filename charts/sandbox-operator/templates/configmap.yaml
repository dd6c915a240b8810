{{- include "sandbox-operator.validate" . -}}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "sandbox-operator.metadata" . | nindent 2 }}
data:
  config.yaml: |
    {{- include "sandbox-operator.config" . | nindent 4 }}
  {{- with .Values.extraCaCertificates }}
  extra-ca.pem: {{ toJson . }}
  {{- end }}
