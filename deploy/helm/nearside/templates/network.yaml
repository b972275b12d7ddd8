{{- if .Values.networkPolicy.enabled }}
{{- $node := include "nearside.labels" (list . "node") }}
{{- $router := include "nearside.labels" (list . "router") }}
{{- $everyNode := include "nearside.everyNode" . }}
{{- if not $everyNode }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "nearside.name" . }}-router
  labels: {{- $router | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- $router | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - from: {{ toJson .Values.networkPolicy.clients }}
      ports: [{ port: 9800 }, { port: 9810 }]
    - from:
        - podSelector:
            matchLabels: {{- $node | nindent 14 }}
      ports: [{ port: 9810 }]
{{- end }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "nearside.name" . }}-node
  labels: {{- $node | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- $node | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    {{- if $everyNode }}
    - from: {{ toJson .Values.networkPolicy.clients }}
      ports: [{ port: 9800 }, { port: 9810 }]
    - from:
        - podSelector:
            matchLabels: {{- $node | nindent 14 }}
      ports: [{ port: 9800 }, { port: 9801 }, { port: 9811 }]
    {{- else }}
    - from:
        - podSelector:
            matchLabels: {{- $router | nindent 14 }}
      ports: [{ port: 9800 }, { port: 9801 }]
    {{- end }}
    - from: {{ toJson .Values.networkPolicy.scrapers }}
      ports: [{ port: 9801 }]
{{- end }}
