{{- $labels := include "nearside.labels" (list . "node") }}
{{- if .Values.serviceMonitor.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ include "nearside.name" . }}
  labels: {{- merge (fromYaml $labels) .Values.serviceMonitor.labels | toYaml | nindent 4 }}
spec:
  selector:
    matchLabels: {{- $labels | nindent 6 }}
  endpoints:
    - { port: admin, interval: 15s }
{{- end }}
{{- if .Values.prometheusRule.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ include "nearside.name" . }}
  labels: {{- merge (fromYaml $labels) .Values.prometheusRule.labels | toYaml | nindent 4 }}
spec: {{- .Files.Get "alerts.yml" | nindent 2 }}
{{- end }}
