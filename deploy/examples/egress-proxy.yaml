# An environment with a host allowlist: its Pods can connect only to DNS and to this Squid proxy.
#
# Apply it, then point the operator, the runners, the tools and the hooks at the proxy:
#
#   helm upgrade sandbox-operator charts/sandbox-operator -n sandbox-operator --reuse-values \
#     --set proxy.https=http://egress-proxy.agents.svc:3128
#
# The proxy setting applies to every environment, so each needs the network.allow peer at the end of this file.
apiVersion: v1
kind: ConfigMap
metadata:
  name: egress-proxy
  namespace: agents
data:
  # A leading dot adds a name's subdomains. Restart the Deployment after a change.
  hosts: |
    api.anthropic.com
    github.com
    pypi.org
    files.pythonhosted.org
  squid.conf: |
    http_port 3128
    # -n disables reverse DNS lookups, so an IP address cannot match a listed name.
    acl listed dstdomain -n "/etc/egress-proxy/hosts"
    acl https port 443
    acl tunnel method CONNECT
    acl internal dst 127.0.0.0/8 169.254.0.0/16 ::1 fe80::/10 fd00:ec2::/32
    # This rule comes first, so that an unlisted name causes no DNS query.
    http_access deny !listed
    http_access deny internal
    http_access allow tunnel https
    http_access deny all

    cache deny all
    cache_mem 0
    max_filedescriptors 16384
    access_log stdio:/dev/stdout
    cache_log /dev/null
    logfile_rotate 0
    pid_filename none
    pinger_enable off
    visible_hostname egress-proxy
    shutdown_lifetime 1 second
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: egress-proxy
  namespace: agents
spec:
  replicas: 2
  selector:
    matchLabels: {app: egress-proxy}
  template:
    metadata:
      labels: {app: egress-proxy}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 13
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: squid
          # Any image that contains Squid works. Pin it by digest.
          image: ubuntu/squid
          command: [squid, -N, -d1, -f, /etc/egress-proxy/squid.conf]
          readinessProbe:
            tcpSocket: {port: 3128}
            periodSeconds: 2
          resources:
            requests: {cpu: 10m, memory: 64Mi}
            limits: {memory: 512Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: config, mountPath: /etc/egress-proxy}
      volumes:
        - name: config
          configMap: {name: egress-proxy}
---
apiVersion: v1
kind: Service
metadata:
  name: egress-proxy
  namespace: agents
spec:
  selector: {app: egress-proxy}
  ports:
    - port: 3128
---
apiVersion: sandbox-operator.dev/v1alpha1
kind: SelfHostedEnvironment
metadata:
  name: restricted
  namespace: agents
spec:
  environmentId: env_0123
  environmentKeySecretRef: {name: coding}
  network:
    egress: Restricted
    allow:
      - namespaceSelector:
          matchLabels: {kubernetes.io/metadata.name: agents}
        podSelector:
          matchLabels: {app: egress-proxy}
        ports:
          - port: 3128
