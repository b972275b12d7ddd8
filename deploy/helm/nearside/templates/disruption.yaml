{{- if not (include "nearside.everyNode" .) }}
{{- range $component := list "node" "router" }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ include "nearside.name" $ }}-{{ $component }}
  labels: {{- include "nearside.labels" (list $ $component) | nindent 4 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "nearside.labels" (list $ $component) | nindent 6 }}
{{- end }}
{{- end }}
