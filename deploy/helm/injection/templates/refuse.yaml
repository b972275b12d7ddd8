apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ .Release.Name }}
spec:
  failurePolicy: Fail
  matchConstraints: {{- include "injection.newPods" . | nindent 4 }}
  validations:
    - expression: "!object.spec.?hostNetwork.orValue(false)"
      message: >-
        A pod with hostNetwork cannot have the Nearside sidecar: its loopback is the node's, so every process there
        could use the pod's credentials. Remove hostNetwork, or label the pod nearside/sidecar=false.
    - expression: {{ include "injection.isSize" (list . "memory") | toJson }}
      message: The annotation nearside/memory takes a whole number of Mi, Gi or Ti, such as 2Gi.
    - expression: {{ include "injection.isSize" (list . "disk") | toJson }}
      message: The annotation nearside/disk takes a whole number of Mi, Gi or Ti, such as 20Gi, or 0 for no disk tier.
    - expression: {{ include "injection.isCpuLimit" . | toJson }}
      message: The annotation nearside/cpu-limit takes a whole number of cores or millicores, such as 2 or 1500m.
    - expression: "object.metadata.?annotations[?'nearside/other-keys'].orValue('refuse') in ['accept', 'refuse']"
      message: The annotation nearside/other-keys takes accept or refuse.
    - expression: {{ printf "%s.matches('^(https?://[^/@ ]+/?)?$')" (include "injection.sharedCache" .) | toJson }}
      message: The annotation nearside/shared-cache takes a URL, such as http://nearside.cache.svc:9810, or "" for none.
{{- include "injection.bindings" (list . "admissionregistration.k8s.io/v1" "ValidatingAdmissionPolicy") }}
