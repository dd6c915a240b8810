{{- if .Values.webhook.secretName -}}
{{- /* A separate Service, so that exposing it exposes neither the metrics nor the canary. */ -}}
apiVersion: v1
kind: Service
metadata:
  {{- include "sandbox-operator.extraMetadata" (dict "root" . "suffix" "-webhook") | nindent 2 }}
spec:
  selector:
    {{- include "sandbox-operator.selector" . | nindent 4 }}
  ports:
    - name: http
      port: 80
      targetPort: webhook
{{- end }}
