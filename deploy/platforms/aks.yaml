# Chart values for AKS, with Cilium, Calico or Azure NPM as the network policy engine. See docs/platforms.md.

# The defaults need no change. List the API server's address, unless the cluster is private.
clusterCidrs: []
