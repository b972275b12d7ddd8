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

{{/* These two are "true" or empty. `helm upgrade --reuse-values` leaves out the tables that a release never had. */}}
{{- define "nearside.everyNode" -}}
{{- if (.Values.everyNode).enabled }}true{{ end -}}
{{- end }}

{{- define "nearside.shares" -}}
{{- if or (.Values.everyNode).enabled (.Values.sharedCache).enabled }}true{{ end -}}
{{- end }}

{{/* What the pods of both components share. Takes (list $ COMPONENT VALUES). */}}
{{- define "nearside.pod" -}}
{{- $values := index . 2 -}}
enableServiceLinks: false
terminationGracePeriodSeconds: 45
imagePullSecrets: {{ toJson (first .).Values.imagePullSecrets }}
nodeSelector: {{ toJson $values.nodeSelector }}
tolerations: {{ toJson $values.tolerations }}
{{- if not (include "nearside.everyNode" (first .)) }}
topologySpreadConstraints:
  - maxSkew: 1
    topologyKey: kubernetes.io/hostname
    whenUnsatisfiable: ScheduleAnyway
    labelSelector:
      matchLabels: {{- include "nearside.labels" (initial .) | nindent 8 }}
{{- end }}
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
{{- $named := $volume -}}
{{- if include "nearside.everyNode" . -}}
  {{- if or (eq $volume "claim") $nodes.storageClass -}}
    {{- fail "A DaemonSet has no volume claims: with everyNode.enabled, set everyNode.hostPath in place of nodes.storageClass or nodes.volume=claim." -}}
  {{- end -}}
  {{- $named = or $volume .Values.everyNode.hostPath -}}
  {{- $volume = default "hostPath" $volume -}}
{{- else if not $volume -}}
  {{- /* Kubernetes refuses to change a StatefulSet's claims. */ -}}
  {{- $installed := lookup "apps/v1" "StatefulSet" .Release.Namespace (include "nearside.name" .) -}}
  {{- if or $nodes.storageClass ($installed.spec).volumeClaimTemplates -}}
    {{- $volume = "claim" -}}
    {{- $named = true -}}
  {{- end -}}
{{- end -}}
{{- $size := $nodes.diskGiB -}}
{{- if kindIs "invalid" $size -}}
  {{- $size = ternary 8 200 (empty $named) -}}
{{- end -}}
{{- dict "volume" (default "emptyDir" $volume) "GiB" $size | toJson -}}
{{- end }}

{{/* The keys that the nodes accept, as JSON. */}}
{{- define "nearside.keys" -}}
{{- $keys := deepCopy (default dict (.Values.config.auth).keys) -}}
{{- if include "nearside.shares" . -}}
  {{- if hasKey $keys "shared" -}}
    {{- fail "config.auth.keys.shared is the chart's own key for the shared cache. Rename yours; sharedCache.paths narrows the chart's." -}}
  {{- end -}}
  {{- $shared := dict "access_key_id" "shared" "access" "read" -}}
  {{- with (.Values.sharedCache).paths -}}
    {{- $_ := set $shared "paths" . -}}
  {{- end -}}
  {{- $_ := set $keys "shared" $shared -}}
{{- end -}}
{{- toJson $keys -}}
{{- end }}

{{- define "nearside.sharedCacheUrl" -}}
http://{{ include "nearside.name" . }}.{{ .Release.Namespace }}.svc.{{ .Values.clusterDomain }}:9810
{{- end }}

{{- define "nearside.toml" -}}
{{- $everyNode := not (empty (include "nearside.everyNode" .)) -}}
{{- $disk := include "nearside.disk" . | fromJson -}}
{{- $config := deepCopy .Values.config -}}
{{- with include "nearside.keys" . | fromJson -}}
  {{- $_ := set $config "auth" (set (default dict $config.auth) "keys" .) -}}
{{- end -}}
{{- if include "nearside.shares" . -}}
  {{- $url := ternary "http://127.0.0.1:9810" (include "nearside.sharedCacheUrl" .) $everyNode -}}
  {{- $_ := set $config "shared_cache" (dict "url" $url "access_key_id" "shared" "secret_file" "/etc/nearside/keys/shared") -}}
{{- end -}}
{{- /* A node of the tier would prefetch files that belong to other nodes. */ -}}
{{- if not (hasKey (default dict $config.prefetch) "enabled") -}}
  {{- $_ := set $config "prefetch" (set (default dict $config.prefetch) "enabled" $everyNode) -}}
{{- end -}}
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
