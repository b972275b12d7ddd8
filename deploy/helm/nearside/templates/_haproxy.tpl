{{- define "nearside.haproxy" -}}
{{- $name := include "nearside.name" . -}}
global
  maxconn 8000
  tune.bufsize 65536
  hard-stop-after 30s
  log stdout format raw daemon notice

resolvers cluster
  parse-resolv-conf
  hold valid 2s

defaults
  mode http
  log global
  timeout connect 2s
  timeout http-request 30s
  timeout client 60s
  timeout server 10m

frontend s3
  bind :9800
  {{- if .Values.router.confirmReads }}
  # A sidecar states how old an answer it can use, or fetches bytes of a version that it has settled on.
  # Any other read is confirmed, since its node may have missed a write. The added header is outside the signature.
  acl states_age req.fhdr(cache-control) -m found
  acl pinned req.fhdr(if-match) -m found
  acl from_sidecar req.fhdr(via) -m sub nearside
  http-request set-header Cache-Control no-cache if METH_GET !states_age !pinned || METH_GET !states_age !from_sidecar
  {{- end }}
  default_backend nodes

frontend health
  bind :9801
  monitor-uri /healthz

backend nodes
  # The decoded path, so that all spellings of a key meet on one node.
  balance hash path,url_dec
  hash-type consistent
  # A read that got no answer goes to the next node. A write does so only if it was never sent.
  retries 3
  option redispatch 1
  retry-on conn-failure empty-response
  http-request disable-l7-retry unless METH_GET
  option httpchk GET /readyz
  default-server check inter 1s fall 2 rise 2 resolvers cluster resolve-prefer ipv4 init-addr none
  # A node's place on the ring follows from its id, so all routers agree.
  {{- range $index := until (int .Values.nodes.replicas) }}
  server node-{{ $index }} {{ $name }}-{{ $index }}.{{ $name }}-nodes.{{ $.Release.Namespace }}.svc.{{ $.Values.clusterDomain }}:9800 port 9801 id {{ add1 $index }}
  {{- end }}
{{ end }}
