apiVersion: v2
name: nearside
description: Nearside, the S3-compatible caching proxy, as a shared tier or as a cache on every node
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.30.0-0"
