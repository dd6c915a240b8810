# The operator's image, which also contains the runner binary.
image:
  # The repository that you pushed the image to, such as registry.example.com/sandbox-operator.
  repository: sandbox-operator
  # Empty means the chart's appVersion.
  tag: ""
  # A digest (sha256:...). When set, it takes precedence over the tag.
  digest: ""

# The image of each session Pod's runner container. Empty means the operator's image.
runnerImage: ""

# The image in which tools run when an environment does not set spec.image. It may end in a digest.
# Empty means <image.repository>-sandbox, with the operator's tag. An image from any other repository
# gets the init container that adapts a stock image.
sandboxImage: ""

# Applies to the operator's Pods and the session Pods.
imagePullPolicy: IfNotPresent

# Names of pull Secrets, for the operator's Pods and the session Pods. Each must exist
# in the release's namespace and in every namespace that has an environment.
imagePullSecrets: []

# The namespaces whose environments are served; they must exist. Empty means all.
# With a list, the chart creates a Role in each namespace and no ClusterRole.
watchNamespaces: []

# The allowed values of spec.baseUrl. An environment key is never sent to any other URL.
allowedBaseUrls:
  - https://api.anthropic.com

# The rate limit for polls, shared by all environments. Polling one environment continuously uses 60.
pollsPerMinute: 600

# Node, Pod and Service CIDRs outside the private ranges. The NetworkPolicy blocks egress to these too.
clusterCidrs: []

# An HTTP proxy for the operator, the runners and the tools. Each environment must
# list it under network.allow if its address is private.
proxy:
  http: ""
  https: ""
  noProxy: ""

# Additional CA certificates to trust, as PEM text: --set-file extraCaCertificates=ca.pem
extraCaCertificates: ""

# The part of a spec that every environment inherits and may override, such as
#   podTemplate: {runtimeClassName: gvisor, labels: {cost-centre: platform}}
#   workspace: {storageClassName: fast, retention: 72h}
# Every optional field can be inherited, except maxSessions and network.enforcement.
environmentDefaults: {}

# SelfHostedEnvironments that the release creates. Each has a name and a spec, and may have a
# namespace (the release's by default), labels and annotations. You must create their key Secrets.
environments: []

webhook:
  # A Secret in the release's namespace with the signing key, or with several during a
  # rotation. Setting it creates the Service <release>-webhook, which serves POST /webhook.
  secretName: ""
  secretKey: ANTHROPIC_WEBHOOK_SIGNING_KEY

monitoring:
  # These two need the Prometheus Operator's CRDs. Set labels that match its selectors.
  serviceMonitor:
    enabled: false
    labels: {}
  prometheusRule:
    enabled: false
    labels: {}
  # A ConfigMap for Grafana's dashboard sidecar.
  dashboard:
    enabled: false
    labels:
      grafana_dashboard: "1"

tracing:
  # An OTLP/HTTP collector, such as http://collector.monitoring.svc:4318. Empty means no traces.
  endpoint: ""

# One replica is the leader and the others are standbys. More than one adds a PodDisruptionBudget.
replicas: 2

crds:
  # Install and upgrade the CRDs with the chart. An uninstall keeps them, because deleting
  # them deletes every environment. Turn this off in all but one release of a cluster.
  install: true

rbac:
  # Add environments and sessions to the built-in view, edit and admin roles. This needs
  # ClusterRoles, so it has no effect when watchNamespaces is set.
  aggregate: true
  # RoleBinding subjects that may read the operator's ConfigMap, besides its namespace's administrators.
  # `kubectl sandbox doctor` needs this permission, and so does `cp` when the session has no Pod.
  pluginUsers: []

# Render the release's Namespace too, for `helm template`. `helm install` has --create-namespace.
createNamespace: false

log:
  # json or text.
  format: json
  # A level, or a filter in the form of RUST_LOG.
  level: info

# The remaining values apply to the operator's own Pods, and mean the same as in a Pod spec.
resources:
  requests:
    cpu: 50m
    memory: 128Mi
  limits:
    memory: 512Mi
podAnnotations: {}
podLabels: {}
# The restricted Pod Security Standard requires these two settings.
podSecurityContext:
  runAsNonRoot: true
  seccompProfile:
    type: RuntimeDefault
priorityClassName: ""
nodeSelector: {}
tolerations: []
# Empty means that replicas prefer different nodes.
affinity: {}
extraEnv: []
extraVolumes: []
extraVolumeMounts: []
