apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "sandbox-operator.metadata" . | nindent 2 }}
