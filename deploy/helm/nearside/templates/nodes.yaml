{{- $name := include "nearside.name" . }}
{{- $labels := include "nearside.labels" (list . "node") }}
{{- $nodes := .Values.nodes }}
{{- $disk := include "nearside.disk" . | fromJson }}
{{- /* 1.1 × cache.memory + 256 MiB, and 8 MiB of index for each GiB of disk: see docs/deployment.md. */}}
{{- $memory := printf "%dMi" (add (mul $nodes.memoryGiB 1127) 256 (mul $disk.GiB 8)) }}
{{- $volume := printf "%dGi" (add $disk.GiB (div $disk.GiB 10) 1) }}
{{- $claims := and $disk.GiB (eq $disk.volume "claim") }}
{{- $borrows := and $disk.GiB (eq $disk.volume "emptyDir") }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ $name }}
  labels: {{- $labels | nindent 4 }}
  annotations: {{ toJson .Values.serviceAccount.annotations }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}-nodes
  labels: {{- $labels | nindent 4 }}
data:
  nearside.toml: | {{- include "nearside.toml" . | nindent 4 }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}-nodes
  labels: {{- $labels | nindent 4 }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true # the routers check health themselves, and faster
  selector: {{- $labels | nindent 4 }}
  ports:
    - { name: s3, port: 9800 }
    - { name: admin, port: 9801 }
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ $name }}
  labels: {{- $labels | nindent 4 }}
spec:
  serviceName: {{ $name }}-nodes
  replicas: {{ $nodes.replicas }}
  podManagementPolicy: Parallel
  minReadySeconds: 30 # the routers see a node's new address before the next one goes
  selector:
    matchLabels: {{- $labels | nindent 6 }}
  template:
    metadata:
      labels: {{- merge (fromYaml $labels) $nodes.podLabels | toYaml | nindent 8 }}
      annotations:
        checksum/config: {{ include "nearside.toml" . | sha256sum | quote }}
    spec:
      {{- include "nearside.pod" (list . "node" $nodes) | nindent 6 }}
      serviceAccountName: {{ $name }}
      automountServiceAccountToken: false
      containers:
        - name: nearside
          image: "{{ required "Set image.repository to where you pushed the image of deploy/Containerfile." .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}"
          args: [serve, --config, /etc/nearside/config/nearside.toml]
          envFrom: {{ toJson $nodes.envFrom }}
          {{- with $nodes.trace }}
          env:
            - { name: POD_NAME, valueFrom: { fieldRef: { fieldPath: metadata.name } } }
            - { name: NEARSIDE_PREFETCH__TRACE, value: {{ printf "%s.$(POD_NAME)" (replace "$" "$$" .) | toJson }} }
          {{- end }}
          ports:
            - { name: s3, containerPort: 9800 }
            - { name: admin, containerPort: 9801 }
          startupProbe:
            httpGet: { path: /healthz, port: admin }
            periodSeconds: 1
            failureThreshold: 300
          readinessProbe:
            httpGet: { path: /readyz, port: admin }
            timeoutSeconds: 5
          livenessProbe:
            httpGet: { path: /healthz, port: admin }
            timeoutSeconds: 5
            failureThreshold: 6
          resources:
            requests:
              cpu: {{ quote $nodes.cpu }}
              memory: {{ $memory }}
              {{- if $borrows }}
              ephemeral-storage: {{ $volume }}
              {{- end }}
            limits:
              memory: {{ $memory }}
          {{- include "nearside.containerSecurity" . | nindent 10 }}
          volumeMounts:
            - { name: config, mountPath: /etc/nearside/config, readOnly: true }
            {{- if (.Values.config.auth).keys }}
            - { name: keys, mountPath: /etc/nearside/keys, readOnly: true }
            {{- end }}
            {{- if $disk.GiB }}
            - { name: cache, mountPath: /var/cache/nearside }
            {{- end }}
      volumes:
        - name: config
          configMap: { name: {{ $name }}-nodes }
        {{- if (.Values.config.auth).keys }}
        - name: keys
          secret: { secretName: {{ quote .Values.keysSecret }}, defaultMode: 288 } # 0440
        {{- end }}
        {{- if $borrows }}
        - name: cache
          emptyDir: { sizeLimit: {{ $volume }} }
        {{- end }}
  {{- if $claims }}
  persistentVolumeClaimRetentionPolicy: { whenDeleted: Delete, whenScaled: Delete }
  volumeClaimTemplates:
    - metadata:
        name: cache
      spec:
        accessModes: [ReadWriteOnce]
        {{- with $nodes.storageClass }}
        storageClassName: {{ quote . }}
        {{- end }}
        resources:
          requests: { storage: {{ $volume }} }
  {{- end }}
