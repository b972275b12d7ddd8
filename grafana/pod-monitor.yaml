apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: nearside-sidecars
spec:
  namespaceSelector: { any: true }
  selector:
    matchLabels: { nearside/sidecar: "true" }
  podMetricsEndpoints:
    - { port: nearside-admin, interval: 15s }
