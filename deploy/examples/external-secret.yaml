# An environment whose key comes from a vault, through the External Secrets Operator.
# The operator watches the Secret, so a key that is rotated in the vault needs no restart.
apiVersion: external-secrets.io/v1
kind: ExternalSecret
metadata:
  name: coding
  namespace: agents
spec:
  refreshInterval: 5m
  secretStoreRef: {kind: ClusterSecretStore, name: vault}
  target:
    name: coding
  data:
    - secretKey: environment-key
      remoteRef: {key: agents/coding, property: environment-key}
---
apiVersion: sandbox-operator.dev/v1alpha1
kind: SelfHostedEnvironment
metadata:
  name: coding
  namespace: agents
spec:
  environmentId: env_0123
  environmentKeySecretRef: {name: coding, key: environment-key}
