{{- if and .Values.rbac.aggregate (not .Values.watchNamespaces) -}}
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ include "sandbox-operator.name" . }}-view
  labels:
    {{- include "sandbox-operator.labels" . | nindent 4 }}
    rbac.authorization.k8s.io/aggregate-to-view: "true"
rules:
  - apiGroups: [sandbox-operator.dev]
    resources: [selfhostedenvironments, selfhostedenvironments/scale, selfhostedenvironments/status, sandboxsessions]
    verbs: [get, list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ include "sandbox-operator.name" . }}-edit
  labels:
    {{- include "sandbox-operator.labels" . | nindent 4 }}
    rbac.authorization.k8s.io/aggregate-to-edit: "true"
rules:
  - apiGroups: [sandbox-operator.dev]
    resources: [selfhostedenvironments]
    verbs: [create, update, patch, delete, deletecollection]
  - apiGroups: [sandbox-operator.dev]
    resources: [selfhostedenvironments/scale]
    verbs: [update, patch]
  {{- /* A patch requests a stop. Without the update verb, status-policy.yaml refuses a patch of the status. */}}
  - apiGroups: [sandbox-operator.dev]
    resources: [sandboxsessions]
    verbs: [patch, delete, deletecollection]
{{- end }}
