{{- if not (include "nearside.everyNode" .) }}
{{- $name := include "nearside.name" . }}
{{- $labels := include "nearside.labels" (list . "router") }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}-router
  labels: {{- $labels | nindent 4 }}
data:
  haproxy.cfg: | {{- include "nearside.haproxy" . | nindent 4 }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  labels: {{- $labels | nindent 4 }}
spec:
  selector: {{- $labels | nindent 4 }}
  ports:
    - { name: s3, port: 9800 }
    - { name: shared-cache, port: 9810 }
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}-router
  labels: {{- $labels | nindent 4 }}
spec:
  replicas: {{ .Values.router.replicas }}
  minReadySeconds: 5
  selector:
    matchLabels: {{- $labels | nindent 6 }}
  template:
    metadata:
      labels: {{- $labels | nindent 8 }}
      annotations:
        checksum/config: {{ include "nearside.haproxy" . | sha256sum | quote }}
    spec:
      {{- include "nearside.pod" (list . "router" .Values.router) | nindent 6 }}
      automountServiceAccountToken: false
      containers:
        - name: haproxy
          image: {{ quote .Values.router.image }}
          command: [haproxy, -W, -db, -f, /etc/haproxy/haproxy.cfg]
          env:
            - { name: POD_IP, valueFrom: { fieldRef: { fieldPath: status.podIP } } }
          ports:
            - { name: s3, containerPort: 9800 }
            - { name: shared-cache, containerPort: 9810 }
            - { name: health, containerPort: 9801 }
          readinessProbe:
            httpGet: { path: /healthz, port: health }
            initialDelaySeconds: 5 # by then it has resolved and checked the nodes
          livenessProbe:
            httpGet: { path: /healthz, port: health }
            timeoutSeconds: 5
            failureThreshold: 6
          lifecycle:
            preStop:
              sleep: { seconds: 10 } # until the Service has stopped sending connections
          resources: {{ toJson .Values.router.resources }}
          {{- include "nearside.containerSecurity" . | nindent 10 }}
          volumeMounts:
            - { name: config, mountPath: /etc/haproxy, readOnly: true }
      volumes:
        - name: config
          configMap: { name: {{ $name }}-router }
{{- end }}
