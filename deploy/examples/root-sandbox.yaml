# Tools run as root with a writable root file system, so the agent can use apt-get. Installed packages last for one Pod.
# The namespace must allow the `baseline` Pod Security Standard.
apiVersion: sandbox-operator.dev/v1alpha1
kind: SelfHostedEnvironment
metadata:
  name: root
  namespace: agents
spec:
  environmentId: env_0123
  environmentKeySecretRef: {name: coding}
  podTemplate:
    runAsRoot: true
    # Root in a user namespace is unprivileged on the node. The alternative is `runtimeClassName: gvisor`.
    hostUsers: false
