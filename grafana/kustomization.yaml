# For a cluster with the Prometheus Operator and Grafana's dashboard loader, as kube-prometheus-stack installs them.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - pod-monitor.yaml
configMapGenerator:
  - name: nearside-dashboard
    files: [nearside.json=dashboard.json]
    options:
      disableNameSuffixHash: true
      labels: { grafana_dashboard: "1" }
