# Chart values for GKE Autopilot. See docs/platforms.md.
clusterCidrs:
  # The default Service range is public address space. Add the control plane's address.
  - 34.118.224.0/20

# Autopilot lowers the limit on ephemeral storage to the request, and without bursting every other limit too.
# These requests equal the default limits on memory and storage. Autopilot bills by them.
resources:
  requests: {cpu: 250m, memory: 512Mi}
environmentDefaults:
  podTemplate:
    resources:
      requests: {cpu: 500m, memory: 2Gi, ephemeral-storage: 4Gi}
    runnerResources:
      requests: {cpu: 250m, memory: 256Mi, ephemeral-storage: 1Gi}
