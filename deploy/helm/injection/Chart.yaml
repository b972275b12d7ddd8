apiVersion: v2
name: nearside-injection
description: Adds the Nearside sidecar to labelled pods, with admission policies and no webhook
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.34.0-0"
