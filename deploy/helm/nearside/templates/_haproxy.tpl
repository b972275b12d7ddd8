{{/* The listener for `shared_cache.url`, and its backend, which the caller gives its servers. */}}
{{- define "nearside.stripes" -}}
frontend shared_cache
  bind "${POD_IP}:9810"
  bind 127.0.0.1:9810
  # A reload then closes no connection on which a request may be under way.
  option idle-close-on-response
  http-request deny unless METH_GET
  default_backend stripes

backend stripes
  balance hdr(x-nearside-stripe)
  hash-type consistent
  # A reader turns to the store after 3 s. Before that, a node that is gone or silent is passed over for the next.
  timeout connect 500ms
  timeout server 2s
  # Two checks of a second each fit into that too. Shorter ones take a node that is only busy for dead.
  timeout check 1s
  retries 2
  option redispatch 1
  retry-on conn-failure empty-response response-timeout
  option httpchk GET /readyz
  default-server check fastinter 100ms fall 2 rise 2 on-marked-down shutdown-sessions
  default-server observe layer4 error-limit 1 on-error fastinter
  # Each unit of weight is 16 places on the ring, and more places make the nodes' shares more even.
  default-server weight 32
{{- end }}

{{/* The balancer beside each node. balancer.sh appends the servers. */}}
{{- define "nearside.balancer" -}}
global
  maxconn 2000
  nbthread 4
  tune.bufsize 65536
  hard-stop-after 30s
  log stdout format raw daemon notice

defaults
  mode http
  log global
  timeout http-request 30s
  timeout client 60s

frontend health
  bind "${POD_IP}:9811"
  monitor-uri /healthz
  http-request return content-type text/plain string "${IDENTITY}" if { path /identity }

{{ include "nearside.stripes" . }}
{{ end }}

{{/* A node's place on the ring follows from its id, so all routers agree. */}}
{{- define "nearside.servers" -}}
{{- $name := include "nearside.name" . -}}
  default-server resolvers cluster resolve-prefer ipv4 init-addr none
  {{- range $index := until (int .Values.nodes.replicas) }}
  server node-{{ $index }} {{ $name }}-{{ $index }}.{{ $name }}-nodes.{{ $.Release.Namespace }}.svc.{{ $.Values.clusterDomain }}:9800 port 9801 id {{ add1 $index }}
  {{- end }}
{{- end }}

{{- define "nearside.haproxy" -}}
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
  use_backend stripes if { req.fhdr(x-nearside-stripe) -m found }
  default_backend nodes

frontend health
  bind "${POD_IP}:9801"
  monitor-uri /healthz

backend nodes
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
  # The decoded path, so that all spellings of a key meet on one node.
  balance hash path,url_dec
  hash-type consistent
  # A read that got no answer goes to the next node. A write does so only if it was never sent.
  retries 3
  option redispatch 1
  retry-on conn-failure empty-response
  http-request disable-l7-retry unless METH_GET
  option httpchk GET /readyz
  default-server check inter 1s fall 2 rise 2
  {{ include "nearside.servers" . }}

{{ include "nearside.stripes" . }}
  default-server inter {{ max 250 (mul .Values.nodes.replicas 20) }}ms
  {{ include "nearside.servers" . }}
{{ end }}
