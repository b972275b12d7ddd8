{{/* Short enough for "-router", and for the revision hash that a StatefulSet appends. */}}
{{- define "nearside.name" -}}
{{- ternary .Release.Name (printf "%s-nearside" .Release.Name) (contains "nearside" .Release.Name) | trunc 45 | trimSuffix "-" -}}
{{- end }}

{{/* The labels of one component's pods. Takes (list $ COMPONENT). */}}
{{- define "nearside.labels" -}}
app.kubernetes.io/name: nearside
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{/* What the pods of both components share. Takes (list $ COMPONENT VALUES). */}}
{{- define "nearside.pod" -}}
{{- $values := index . 2 -}}
enableServiceLinks: false
terminationGracePeriodSeconds: 45
imagePullSecrets: {{ toJson (first .).Values.imagePullSecrets }}
nodeSelector: {{ toJson $values.nodeSelector }}
tolerations: {{ toJson $values.tolerations }}
topologySpreadConstraints:
  - maxSkew: 1
    topologyKey: kubernetes.io/hostname
    whenUnsatisfiable: ScheduleAnyway
    labelSelector:
      matchLabels: {{- include "nearside.labels" (initial .) | nindent 8 }}
securityContext:
  runAsNonRoot: true
  runAsUser: 65532
  runAsGroup: 65532
  fsGroup: 65532
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: { type: RuntimeDefault }
{{- end }}

{{- define "nearside.containerSecurity" -}}
securityContext:
  readOnlyRootFilesystem: true
  allowPrivilegeEscalation: false
  capabilities: { drop: [ALL] }
{{- end }}

{{/* A node's disk tier, as JSON: its `volume` and its size in `GiB`. */}}
{{- define "nearside.disk" -}}
{{- $nodes := .Values.nodes -}}
{{- $volume := $nodes.volume -}}
{{- if not $volume -}}
  {{- /* Kubernetes refuses to change a StatefulSet's claims. */ -}}
  {{- $installed := lookup "apps/v1" "StatefulSet" .Release.Namespace (include "nearside.name" .) -}}
  {{- if or $nodes.storageClass ($installed.spec).volumeClaimTemplates -}}
    {{- $volume = "claim" -}}
  {{- end -}}
{{- end -}}
{{- $size := $nodes.diskGiB -}}
{{- if kindIs "invalid" $size -}}
  {{- $size = ternary 8 200 (empty $volume) -}}
{{- end -}}
{{- dict "volume" (default "emptyDir" $volume) "GiB" $size | toJson -}}
{{- end }}

{{- define "nearside.toml" -}}
{{- $disk := include "nearside.disk" . | fromJson -}}
{{- $config := deepCopy .Values.config -}}
{{- range $name, $key := ($config.auth).keys -}}
  {{- $_ := set $key "secret_file" (printf "/etc/nearside/keys/%s" $name) -}}
{{- end -}}
{{- $cache := dict "memory" (printf "%dGiB" (int .Values.nodes.memoryGiB)) -}}
{{- if $disk.GiB -}}
  {{- $_ := set $cache "disk" (printf "%dGiB" (int $disk.GiB)) -}}
  {{- $_ := set $cache "disk_path" "/var/cache/nearside/blocks" -}}
{{- end -}}
{{- $server := dict "listen" "[::]:9800" "admin_listen" "[::]:9801" -}}
{{- mergeOverwrite $config (dict "server" $server "cache" $cache) | toToml -}}
{{- end }}
