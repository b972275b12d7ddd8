{{- $name := include "nearside.name" . }}
{{- $labels := include "nearside.labels" (list . "node") }}
{{- $nodes := .Values.nodes }}
{{- $disk := include "nearside.disk" . | fromJson }}
{{- /* 1.1 × cache.memory + 256 MiB, and 8 MiB of index for each GiB of disk: see docs/deployment.md. */}}
{{- $memory := printf "%dMi" (add (mul $nodes.memoryGiB 1127) 256 (mul $disk.GiB 8)) }}
{{- $volume := printf "%dGi" (add $disk.GiB (div $disk.GiB 10) 1) }}
{{- $claims := and $disk.GiB (eq $disk.volume "claim") }}
{{- $borrows := and $disk.GiB (eq $disk.volume "emptyDir") }}
{{- $onHost := and $disk.GiB (eq $disk.volume "hostPath") }}
{{- $everyNode := include "nearside.everyNode" . }}
{{- $keys := include "nearside.keys" . | fromJson }}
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
{{- if $everyNode }}
  haproxy.cfg: | {{- include "nearside.balancer" . | nindent 4 }}
  balancer.sh: | {{- .Files.Get "balancer.sh" | nindent 4 }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  labels: {{- $labels | nindent 4 }}
spec:
  internalTrafficPolicy: Local
  selector: {{- $labels | nindent 4 }}
  ports:
    - { name: s3, port: 9800 }
    - { name: shared-cache, port: 9810 }
{{- end }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}-nodes
  labels: {{- $labels | nindent 4 }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true # HAProxy checks health itself, and faster
  selector: {{- $labels | nindent 4 }}
  ports:
    - { name: s3, port: 9800 }
    - { name: admin, port: 9801 }
---
apiVersion: apps/v1
kind: {{ if $everyNode }}DaemonSet{{ else }}StatefulSet{{ end }}
metadata:
  name: {{ $name }}
  labels: {{- $labels | nindent 4 }}
spec:
  {{- if $everyNode }}
  # There is no surge, since only one process can hold a machine's disk tier.
  updateStrategy:
    rollingUpdate: { maxUnavailable: {{ .Values.everyNode.maxUnavailable | default "10%" | toJson }} }
  {{- else }}
  serviceName: {{ $name }}-nodes
  replicas: {{ $nodes.replicas }}
  podManagementPolicy: Parallel
  {{- end }}
  minReadySeconds: 30 # HAProxy sees a node's new address before the next one goes
  selector:
    matchLabels: {{- $labels | nindent 6 }}
  template:
    metadata:
      labels: {{- merge (fromYaml $labels) $nodes.podLabels | toYaml | nindent 8 }}
      annotations:
        checksum/config: {{ include "nearside.toml" . | sha256sum | quote }}
        {{- if $everyNode }}
        checksum/balancer: {{ print (include "nearside.balancer" .) (.Files.Get "balancer.sh") | sha256sum | quote }}
        {{- end }}
    spec:
      {{- include "nearside.pod" (list . "node" $nodes) | nindent 6 }}
      serviceAccountName: {{ $name }}
      automountServiceAccountToken: false
      {{- if $everyNode }}
      {{- with .Values.everyNode.priorityClassName }}
      priorityClassName: {{ quote . }}
      {{- end }}
      initContainers:
        {{- if $onHost }}
        # The kubelet makes the folder for root, and fsGroup does not apply to a hostPath.
        - name: own-the-folder
          image: {{ quote .Values.router.image }}
          command: [chown, "65532:65532", /var/cache/nearside]
          resources:
            requests: { cpu: 10m, memory: 32Mi }
            limits: { memory: 32Mi }
          securityContext:
            runAsNonRoot: false
            runAsUser: 0
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL], add: [CHOWN] }
          volumeMounts:
            - { name: cache, mountPath: /var/cache/nearside }
        {{- end }}
        - name: haproxy
          image: {{ quote .Values.router.image }}
          restartPolicy: Always # starts before the node, and stops after it has drained
          command:
            - bash
            - /etc/nearside/config/balancer.sh
            - /etc/nearside/config/haproxy.cfg
            - /run/balancer
            - {{ $name }}-nodes.{{ .Release.Namespace }}.svc.{{ .Values.clusterDomain }}.
          env:
            - { name: POD_IP, valueFrom: { fieldRef: { fieldPath: status.podIP } } }
            - { name: NODE_NAME, valueFrom: { fieldRef: { fieldPath: spec.nodeName } } }
            - { name: TMPDIR, value: /run/balancer }
          ports:
            - { name: shared-cache, containerPort: 9810 }
            - { name: health, containerPort: 9811 }
          startupProbe:
            httpGet: { path: /healthz, port: 9811 }
            periodSeconds: 1
            failureThreshold: 120
          livenessProbe:
            httpGet: { path: /healthz, port: 9811 }
            timeoutSeconds: 5
            failureThreshold: 6
          resources: {{ toJson (default dict .Values.everyNode.balancerResources) }}
          {{- include "nearside.containerSecurity" . | nindent 10 }}
          volumeMounts:
            - { name: config, mountPath: /etc/nearside/config, readOnly: true }
            - { name: balancer, mountPath: /run/balancer }
      {{- end }}
      containers:
        - name: nearside
          image: "{{ required "Set image.repository to where you pushed the image of deploy/Containerfile." .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}"
          args: [serve, --config, /etc/nearside/config/nearside.toml]
          envFrom: {{ toJson $nodes.envFrom }}
          {{- with $nodes.trace }}
          env:
            {{- /* A DaemonSet's pod gets a new name whenever it is replaced. */}}
            {{- $own := ternary "POD_NAME" "NODE_NAME" (empty $everyNode) }}
            - { name: {{ $own }}, valueFrom: { fieldRef: { fieldPath: {{ ternary "metadata.name" "spec.nodeName" (empty $everyNode) }} } } }
            - { name: NEARSIDE_PREFETCH__TRACE, value: {{ printf "%s.$(%s)" (replace "$" "$$" .) $own | toJson }} }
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
            {{- if $keys }}
            - { name: keys, mountPath: /etc/nearside/keys, readOnly: true }
            {{- end }}
            {{- if $disk.GiB }}
            - { name: cache, mountPath: /var/cache/nearside }
            {{- end }}
      volumes:
        - name: config
          configMap: { name: {{ $name }}-nodes }
        {{- if $keys }}
        - name: keys
          secret: { secretName: {{ quote .Values.keysSecret }}, defaultMode: 288 } # 0440
        {{- end }}
        {{- if $everyNode }}
        - name: balancer
          emptyDir: { medium: Memory, sizeLimit: 8Mi }
        {{- end }}
        {{- if $onHost }}
        - name: cache
          hostPath:
            path: {{ printf "%s/%s/%s" (.Values.everyNode.hostPath | default "/var/cache/nearside") .Release.Namespace $name | clean | quote }}
            type: DirectoryOrCreate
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
