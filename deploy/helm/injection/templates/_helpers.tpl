{{- define "injection.newPods" -}}
resourceRules:
  - { apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods] }
{{- end }}

{{/* Binds a policy to labelled pods, and to the other pods of labelled namespaces. Takes (list $ API_VERSION KIND). */}}
{{- define "injection.bindings" -}}
{{- $name := (first .).Release.Name }}
{{- range $scope := list "pods" "namespaces" }}
---
apiVersion: {{ index $ 1 }}
kind: {{ last $ }}Binding
metadata:
  name: {{ $name }}-{{ $scope }}
spec:
  policyName: {{ $name }}
  {{- if eq (last $) "ValidatingAdmissionPolicy" }}
  validationActions: [Deny]
  {{- end }}
  matchResources:
    {{- if eq $scope "pods" }}
    objectSelector:
      matchLabels: { nearside/sidecar: "true" }
    {{- else }}
    namespaceSelector:
      matchLabels: { nearside/sidecar: "true" }
    objectSelector:
      matchExpressions:
        - { key: nearside/sidecar, operator: NotIn, values: ["true", "false"] }
    {{- end }}
{{- end }}
{{- end }}

{{/* CEL for the text of a pod's size annotation, or its default. Takes (list $ "memory") or (list $ "disk"). */}}
{{- define "injection.size" -}}
object.metadata.?annotations[?'nearside/{{ last . }}'].orValue({{ index (first .).Values (last .) | toString | toJson }})
{{- end }}

{{/* CEL for whether that text is a size. */}}
{{- define "injection.isSize" -}}
{{ include "injection.size" . }}.matches('^({{ if eq (last .) "disk" }}0|{{ end }}[1-9][0-9]{0,5}(Mi|Gi|Ti)B?)$')
{{- end }}

{{/* CEL for whether the annotation nearside/cpu-limit, if the pod has it, is a number of cores or millicores. */}}
{{- define "injection.isCpuLimit" -}}
object.metadata.?annotations[?'nearside/cpu-limit'].orValue('1').matches('^[1-9][0-9]{0,5}m?$')
{{- end }}

{{/* CEL for the URL of a pod's shared cache, which is empty if it has none. */}}
{{- define "injection.sharedCache" -}}
string(object.metadata.?annotations[?'nearside/shared-cache'].orValue({{ .Values.sharedCache | default "" | toJson }}))
{{- end }}
