# Chart values for EKS. The VPC CNI must have network policies enabled. See docs/platforms.md.

# With IPv6, Pods and nodes have public addresses: list the VPC's IPv6 range, and set ENABLE_V4_EGRESS=false in the VPC CNI.
clusterCidrs: []

environmentDefaults:
  workspace:
    # A cluster may have no default StorageClass. Create this one for the EBS CSI driver, or name your own.
    storageClassName: gp3
