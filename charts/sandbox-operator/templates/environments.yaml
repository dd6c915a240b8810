{{- /*
Environments are ordinary resources, with one exception. Helm rejects a release that contains a kind which the cluster
does not serve yet. So when Helm itself installs the CRDs, it creates the environments in a hook, with its ownership
metadata, and the next upgrade adopts them.

Argo CD never compares a hook with its source, and applies CRDs first by itself. It renders the chart without a
cluster, as `helm template` does, and `lookup` then finds nothing.
*/ -}}
{{- $isKnown := .Capabilities.APIVersions.Has "sandbox-operator.dev/v1alpha1/SelfHostedEnvironment" }}
{{- $needsHook := and .Values.environments .Values.crds.install (not $isKnown) (lookup "v1" "Namespace" "" "default") }}
{{- if $needsHook }}
# Helm does not wait for its CRDs to be served. This Pod succeeds once they are.
apiVersion: v1
kind: Pod
metadata:
  name: {{ include "sandbox-operator.name" . | trunc 53 | trimSuffix "-" }}-await-crd
  namespace: {{ .Release.Namespace | quote }}
  annotations:
    helm.sh/hook: post-install,post-upgrade
    helm.sh/hook-weight: "-1"
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
spec:
  {{- include "sandbox-operator.podSettings" . | trim | nindent 2 }}
  restartPolicy: OnFailure
  containers:
    - name: await
      {{- include "sandbox-operator.containerSettings" . | trim | nindent 6 }}
      args: [status, --namespace, {{ .Values.watchNamespaces | default (list .Release.Namespace) | first | quote }}]
{{- end }}
{{- range .Values.environments }}
{{- $namespace := .namespace | default $.Release.Namespace }}
{{- if and $.Values.watchNamespaces (not (has $namespace $.Values.watchNamespaces)) }}
{{- fail (printf "environment %s is in namespace %s, which is not among watchNamespaces" .name $namespace) }}
{{- end }}
{{- $labels := merge dict (.labels | default dict) (include "sandbox-operator.labels" $ | fromYaml) }}
{{- $annotations := merge dict (.annotations | default dict) }}
{{- if $needsHook }}
{{- $_ := set $labels "app.kubernetes.io/managed-by" "Helm" }}
{{- $_ := set $annotations "helm.sh/hook" "post-install,post-upgrade" }}
{{- $_ := set $annotations "meta.helm.sh/release-name" $.Release.Name }}
{{- $_ := set $annotations "meta.helm.sh/release-namespace" $.Release.Namespace }}
{{- end }}
---
apiVersion: sandbox-operator.dev/v1alpha1
kind: SelfHostedEnvironment
metadata:
  {{- dict "name" .name "namespace" $namespace "labels" $labels "annotations" $annotations | toYaml | nindent 2 }}
spec:
  {{- toYaml .spec | nindent 2 }}
{{- end }}
