apiVersion: v2
name: sandbox-operator
description: Runs the tool calls of self-hosted Managed Agents sessions on Kubernetes, one Pod for each session
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.33.0-0"
annotations:
  licenses: Apache-2.0
