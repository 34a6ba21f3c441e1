apiVersion: v2
name: tuneguard
description: Fine-tuning jobs that survive running out of memory
type: application
version: 0.3.0
appVersion: 0.3.0
# The guard is a native sidecar.
kubeVersion: ">=1.29.0-0"
