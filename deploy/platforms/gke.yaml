# Chart values for GKE Standard, with Dataplane V2 or Calico. See docs/platforms.md.
clusterCidrs:
  # The default Service range is public address space. Add the control plane's address, and any public node range.
  - 34.118.224.0/20
