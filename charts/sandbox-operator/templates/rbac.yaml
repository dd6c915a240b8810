{{- /* The operator's permissions in each namespace that it serves. */ -}}
{{- define "sandbox-operator.servingRules" -}}
- apiGroups: [sandbox-operator.dev]
  resources: [selfhostedenvironments]
  verbs: [list, watch]
- apiGroups: [sandbox-operator.dev]
  resources: [selfhostedenvironments/status]
  verbs: [patch]
- apiGroups: [sandbox-operator.dev]
  resources: [sandboxsessions]
  verbs: [get, list, watch, create, update, patch, delete]
- apiGroups: [""]
  resources: [pods]
  verbs: [get, list, watch, create, patch, delete]
- apiGroups: [""]
  resources: [secrets]
  verbs: [get, list, watch, create, update, patch, delete]
- apiGroups: [""]
  resources: [persistentvolumeclaims]
  verbs: [get, list, watch, create, patch, delete]
- apiGroups: [""]
  resources: [resourcequotas]
  verbs: [list, watch]
- apiGroups: [networking.k8s.io]
  resources: [networkpolicies]
  verbs: [get, list, watch, create, update, patch, delete]
- apiGroups: [events.k8s.io]
  resources: [events]
  verbs: [create, list, patch]
{{- end -}}

{{- /* Its additional permissions when it serves the whole cluster. */ -}}
{{- define "sandbox-operator.clusterRules" -}}
- apiGroups: [storage.k8s.io]
  resources: [storageclasses]
  verbs: [get]
{{- end -}}

{{- /* Its permissions in its own namespace. */ -}}
{{- define "sandbox-operator.electionRules" -}}
- apiGroups: [coordination.k8s.io]
  resources: [leases]
  verbs: [create]
- apiGroups: [coordination.k8s.io]
  resources: [leases]
  resourceNames: [sandbox-operator]
  verbs: [get, update]
{{- if .Values.webhook.secretName }}
{{- /* A standby reads the leader's Pod IP to forward webhook deliveries. */}}
- apiGroups: [""]
  resources: [pods]
  verbs: [get]
{{- end }}
{{- end -}}

{{- /* A Role and its RoleBinding to the operator, or their cluster-wide kinds if no namespace is given. */ -}}
{{- define "sandbox-operator.grant" }}
{{- $role := ternary "ClusterRole" "Role" (empty .namespace) }}
{{- range $kind := list $role (print $role "Binding") }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}
metadata:
  name: {{ $.name }}
  {{- with $.namespace }}
  namespace: {{ . | quote }}
  {{- end }}
  labels:
    {{- include "sandbox-operator.labels" $.root | nindent 4 }}
{{- if eq $kind $role }}
rules:
  {{- $.rules | nindent 2 }}
{{- else }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: {{ $role }}
  name: {{ $.name }}
subjects:
  - kind: ServiceAccount
    name: {{ include "sandbox-operator.name" $.root }}
    namespace: {{ $.root.Release.Namespace | quote }}
{{- end }}
{{- end }}
{{- end -}}

{{- $name := include "sandbox-operator.name" . }}
{{- $serving := include "sandbox-operator.servingRules" . }}
{{- range .Values.watchNamespaces }}
{{- include "sandbox-operator.grant" (dict "root" $ "name" $name "namespace" . "rules" $serving) }}
{{- else }}
{{- $rules := print $serving "\n" (include "sandbox-operator.clusterRules" .) }}
{{- include "sandbox-operator.grant" (dict "root" $ "name" $name "rules" $rules) }}
{{- end }}
{{- $election := include "sandbox-operator.electionRules" . }}
{{- include "sandbox-operator.grant" (dict "root" $ "name" (print $name "-election") "namespace" .Release.Namespace "rules" $election) }}
