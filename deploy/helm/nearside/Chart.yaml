apiVersion: v2
name: nearside
description: A shared tier of Nearside, the S3-compatible caching proxy, behind HAProxy
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.30.0-0"
