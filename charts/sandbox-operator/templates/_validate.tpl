{{/* Checks of the values for which values.schema.json cannot give a clear message. The operator would not start with them. */}}
{{- define "sandbox-operator.validate" -}}
{{- if gt (len (.Values.extraCaCertificates | default "")) 131072 -}}
{{- fail "extraCaCertificates must fit in 128 KiB" -}}
{{- end -}}
{{- with .Values.environmentDefaults -}}
{{- $version := first ($.Files.Get "files/selfhostedenvironments.yaml" | fromYaml).spec.versions -}}
{{- $schema := $version.schema.openAPIV3Schema.properties.spec -}}
{{- include "sandbox-operator.validateDefault" (dict "path" "environmentDefaults" "value" . "schema" $schema) -}}
{{- end -}}
{{- end -}}

{{/* Checks one part of environmentDefaults recursively. Takes its path, its value and its schema in the CRD. */}}
{{- define "sandbox-operator.validateDefault" -}}
{{- $alwaysSet := list "environmentId" "environmentKeySecretRef.name" "maxSessions" "network.enforcement" -}}
{{- if kindIs "invalid" .value -}}
{{- /* A null value is unset. */ -}}
{{- else if has (trimPrefix "environmentDefaults." .path) $alwaysSet -}}
{{- fail (printf "%s cannot be inherited, because every environment sets it" .path) -}}
{{- else if kindIs "map" .value -}}
{{- range $name, $field := .value -}}
{{- with get ($.schema.properties | default dict) $name -}}
{{- include "sandbox-operator.validateDefault" (dict "path" (printf "%s.%s" $.path $name) "value" $field "schema" .) -}}
{{- end -}}
{{- end -}}
{{- else if kindIs "slice" .value -}}
{{- range $index, $item := .value -}}
{{- $path := printf "%s[%d]" $.path $index -}}
{{- include "sandbox-operator.validateDefault" (dict "path" $path "value" $item "schema" $.schema.items) -}}
{{- end -}}
{{- else if kindIs "string" .value -}}
{{- /* The CEL rules that are one regular expression, such as the one for durations. */ -}}
{{- range get .schema "x-kubernetes-validations" | default list -}}
{{- if regexMatch "^self[.]matches[(]'[^']*'[)]$" .rule -}}
{{- if not (regexMatch (index (splitList "'" .rule) 1) $.value) -}}
{{- fail (printf "%s is %q, and %s" $.path $.value .message) -}}
{{- end -}}
{{- end -}}
{{- end -}}
{{- end -}}
{{- end -}}
