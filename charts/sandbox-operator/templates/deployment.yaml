apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "sandbox-operator.metadata" . | nindent 2 }}
spec:
  replicas: {{ .Values.replicas | int }}
  strategy:
    rollingUpdate:
      maxSurge: 100%
      maxUnavailable: 0
  selector:
    matchLabels:
      {{- include "sandbox-operator.selector" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- merge (include "sandbox-operator.labels" . | fromYaml) (.Values.podLabels | default dict) | toYaml | nindent 8 }}
      annotations:
        checksum/config: {{ include (print .Template.BasePath "/configmap.yaml") . | sha256sum | quote }}
        {{- with .Values.podAnnotations }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
    spec:
      {{- include "sandbox-operator.podSettings" . | trim | nindent 6 }}
      affinity:
        {{- if .Values.affinity }}
        {{- toYaml .Values.affinity | nindent 8 }}
        {{- else }}
        podAntiAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
            - weight: 100
              podAffinityTerm:
                topologyKey: kubernetes.io/hostname
                labelSelector:
                  matchLabels:
                    {{- include "sandbox-operator.selector" . | nindent 20 }}
        {{- end }}
      containers:
        - name: operator
          {{- include "sandbox-operator.containerSettings" . | trim | nindent 10 }}
          args:
            - run
            - --config=/etc/sandbox-operator/config.yaml
            - --log-format={{ .Values.log.format }}
            {{- if .Values.webhook.secretName }}
            - --webhook-key-file=/run/webhook/key
            {{- end }}
          env:
            - name: POD_NAME
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
            - name: POD_NAMESPACE
              valueFrom: {fieldRef: {fieldPath: metadata.namespace}}
            - name: POD_IPS
              valueFrom: {fieldRef: {fieldPath: status.podIPs}}
            - name: RUST_LOG
              value: {{ .Values.log.level | quote }}
            {{- range $name, $key := dict "HTTP_PROXY" "http" "HTTPS_PROXY" "https" "NO_PROXY" "noProxy" }}
            {{- with get ($.Values.proxy | default dict) $key }}
            - name: {{ $name }}
              value: {{ quote . }}
            {{- end }}
            {{- end }}
            {{- if .Values.extraCaCertificates }}
            - name: SANDBOX_EXTRA_CA_FILE
              value: {{ include "sandbox-operator.extraCaFile" . }}
            {{- end }}
            {{- with .Values.tracing.endpoint }}
            - name: OTEL_EXPORTER_OTLP_ENDPOINT
              value: {{ quote . }}
            {{- end }}
            {{- with .Values.extraEnv }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          ports:
            - name: http
              containerPort: 8080
            - name: canary
              containerPort: 8081
            - name: canary-control
              containerPort: 8083
            {{- if .Values.webhook.secretName }}
            - name: webhook
              containerPort: 8082
            {{- end }}
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 2
            timeoutSeconds: 5
          volumeMounts:
            - name: config
              mountPath: /etc/sandbox-operator
              readOnly: true
            {{- if .Values.webhook.secretName }}
            - name: webhook
              mountPath: /run/webhook
              readOnly: true
            {{- end }}
            {{- with .Values.extraVolumeMounts }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
      volumes:
        - name: config
          configMap:
            name: {{ include "sandbox-operator.name" . }}
        {{- with .Values.webhook.secretName }}
        - name: webhook
          secret:
            secretName: {{ quote . }}
            # Polling works without webhooks, so a missing Secret must not block the Pod.
            optional: true
            items:
              - {key: {{ quote $.Values.webhook.secretKey }}, path: key}
        {{- end }}
        {{- with .Values.extraVolumes }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
