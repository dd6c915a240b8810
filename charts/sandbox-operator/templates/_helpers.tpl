{{/* The name of the release's objects. */}}
{{- define "sandbox-operator.name" -}}
{{- if contains .Chart.Name .Release.Name -}}
{{- .Release.Name -}}
{{- else -}}
{{- printf "%s-%s" .Release.Name .Chart.Name | trunc 63 | trimSuffix "-" -}}
{{- end -}}
{{- end -}}

{{- define "sandbox-operator.selector" -}}
app.kubernetes.io/name: {{ .Chart.Name }}
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end -}}

{{- define "sandbox-operator.labels" -}}
{{ include "sandbox-operator.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
{{- end -}}

{{/* The metadata of an object in the release's namespace. */}}
{{- define "sandbox-operator.metadata" -}}
name: {{ include "sandbox-operator.name" . }}
namespace: {{ .Release.Namespace | quote }}
labels:
  {{- include "sandbox-operator.labels" . | nindent 2 }}
{{- end -}}

{{/* The metadata of an object with a name suffix or extra labels. Takes root, suffix and labels. */}}
{{- define "sandbox-operator.extraMetadata" -}}
{{- $suffix := .suffix | default "" -}}
name: {{ include "sandbox-operator.name" .root | trunc (int (sub 63 (len $suffix))) | trimSuffix "-" }}{{ $suffix }}
namespace: {{ .root.Release.Namespace | quote }}
labels:
  {{- merge (include "sandbox-operator.labels" .root | fromYaml) (.labels | default dict) | toYaml | nindent 2 }}
{{- end -}}

{{- define "sandbox-operator.tag" -}}
{{- .Values.image.tag | default .Chart.AppVersion -}}
{{- end -}}

{{- define "sandbox-operator.image" -}}
{{- .Values.image.repository }}:{{ include "sandbox-operator.tag" . }}{{ with .Values.image.digest }}@{{ . }}{{ end -}}
{{- end -}}

{{/* The Pod spec fields that the operator shares with the Helm hook that waits for the CRDs. */}}
{{- define "sandbox-operator.podSettings" -}}
serviceAccountName: {{ include "sandbox-operator.name" . }}
enableServiceLinks: false
terminationGracePeriodSeconds: 10
{{- with .Values.imagePullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ quote . }}
  {{- end }}
{{- end }}
securityContext:
  {{- .Values.podSecurityContext | default dict | toYaml | nindent 2 }}
{{- range $field := list "nodeSelector" "priorityClassName" "tolerations" }}
{{- with get $.Values $field }}
{{- dict $field . | toYaml | nindent 0 }}
{{- end }}
{{- end }}
{{- end -}}

{{- define "sandbox-operator.containerSettings" -}}
image: {{ include "sandbox-operator.image" . | quote }}
imagePullPolicy: {{ .Values.imagePullPolicy }}
command: [/sandbox-operator]
resources:
  {{- .Values.resources | default dict | toYaml | nindent 2 }}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities:
    drop: [ALL]
terminationMessagePolicy: FallbackToLogsOnError
{{- end -}}

{{- define "sandbox-operator.extraCaFile" -}}
/etc/sandbox-operator/extra-ca.pem
{{- end -}}

{{/* The operator's configuration file. */}}
{{- define "sandbox-operator.config" -}}
{{- $sandbox := printf "%s-sandbox:%s" .Values.image.repository (include "sandbox-operator.tag" .) -}}
runnerImage: {{ .Values.runnerImage | default (include "sandbox-operator.image" .) | toJson }}
sandboxImage: {{ .Values.sandboxImage | default $sandbox | toJson }}
imagePullPolicy: {{ .Values.imagePullPolicy }}
watchNamespaces: {{ .Values.watchNamespaces | default list | toJson }}
allowedBaseUrls: {{ .Values.allowedBaseUrls | toJson }}
pollsPerMinute: {{ .Values.pollsPerMinute | int }}
imagePullSecrets: {{ .Values.imagePullSecrets | default list | toJson }}
networkCanary: {{ include "sandbox-operator.name" . }}.{{ .Release.Namespace }}.svc:8083
operatorPods: {{ dict "namespace" .Release.Namespace "labels" (include "sandbox-operator.selector" . | fromYaml) | toJson }}
clusterCidrs: {{ .Values.clusterCidrs | default list | toJson }}
proxy: {{ .Values.proxy | default dict | toJson }}
{{- with .Values.environmentDefaults }}
environmentDefaults: {{ toJson . }}
{{- end }}
{{- if .Values.extraCaCertificates }}
extraCaFile: {{ include "sandbox-operator.extraCaFile" . }}
{{- end }}
{{- end -}}
