{{- with .Values.rbac.pluginUsers -}}
{{- $metadata := include "sandbox-operator.extraMetadata" (dict "root" $ "suffix" "-plugin") -}}
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- $metadata | nindent 2 }}
rules:
  - apiGroups: [""]
    resources: [configmaps, services]
    verbs: [get, list]
  - apiGroups: [apps]
    resources: [deployments]
    verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  {{- $metadata | nindent 2 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: {{ (fromYaml $metadata).name }}
subjects:
  {{- toYaml . | nindent 2 }}
{{- end }}
