apiVersion: 1
providers:
  - name: nearside
    type: file
    options: { path: /etc/grafana/dashboards }
