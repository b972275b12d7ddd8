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
  # The pod's own address works on IPv4 and IPv6 clusters alike. Loopback is for kubectl port-forward.
  bind "${POD_IP}:9800"
  bind 127.0.0.1:9800
  {{- if .Values.router.confirmReads }}
  # A sidecar states how old an answer it can use, or fetches bytes of a version that it has chosen.
  # Any other read is revalidated, since its node may have missed a write.
  acl from_sidecar req.fhdr(via) -m sub nearside
  acl states_age req.fhdr(cache-control) -m found
  acl pinned req.fhdr(if-match) -m found
  # A header that the client sent may be signed, so a Cache-Control of its own is overruled with Pragma.
  http-request set-header Pragma no-cache if METH_GET states_age !from_sidecar
  http-request set-header Cache-Control no-cache if METH_GET !states_age !pinned || METH_GET !states_age !from_sidecar
  {{- end }}
  default_backend nodes

frontend health
  bind "${POD_IP}:9801"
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
