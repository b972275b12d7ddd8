image:
  repository: "" # required: where you pushed the image of deploy/Containerfile
  tag: "" # default: the chart's appVersion
imagePullSecrets: []

# Nearside's settings, as in nearside.toml. The chart sets the listeners, the caches and each key's secret_file.
config:
  upstreams:
    default:
      url: s3://
  auth:
    # The secret of the key NAME is the entry NAME of keysSecret. `clients: null` removes this key.
    keys:
      clients:
        access_key_id: clients
        access: write
  prefetch: {} # on with everyNode; off in the tier, where a node would fetch files that belong to other nodes
  log:
    format: json

keysSecret: nearside-keys # a Secret that you create

serviceAccount:
  annotations: {} # workload identity, for example eks.amazonaws.com/role-arn

# A cache on every machine, as a DaemonSet, in place of the tier. docs/sharing.md compares the two.
# `nodes` still gives the sizes and picks the machines; of `router`, only the image is used.
everyNode:
  enabled: false
  # The disk tier is in HOSTPATH/NAMESPACE/NAME, and outlives pods and the release. Default: /var/cache/nearside.
  # `nodes.volume: emptyDir` needs no privileged namespace, but a replaced pod then starts cold.
  hostPath: ""
  maxUnavailable: 10% # during a rolling restart
  priorityClassName: "" # a high one makes room on machines that are full
  balancerResources:
    requests: { cpu: 100m, memory: 128Mi }
    limits: { memory: 512Mi }

# Adds the read-only key `shared`, whose secret is the entry `shared` of keysSecret. Sidecars and the nodes themselves
# fetch stripes with it. Whoever has it can read all that the nodes can, within `paths`.
sharedCache:
  enabled: false # for the tier; everyNode always has it
  paths: [] # BUCKET/PREFIX; default: all

nodes:
  replicas: 3
  memoryGiB: 8 # cache.memory; the pod's memory request and limit follow from this and diskGiB
  # With none of these three, a node has 8 GiB on an emptyDir, since a cluster need not have any StorageClass.
  # A release that already has volume claims keeps them.
  storageClass: "" # naming one turns `volume` to `claim`
  volume: "" # `claim` keeps the disk tier when a pod is replaced; `emptyDir` uses the machine's own disk
  diskGiB: null # cache.disk; 0 for no disk tier; 200 once a class, a volume or everyNode.hostPath is named
  trace: "" # s3://BUCKET/KEY, which warms a new pod; each node reads other objects, so it adds .POD_NAME or .NODE_NAME
  cpu: "2" # a request; there is no limit
  envFrom: [] # for example a secretRef with AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY
  podLabels: {}
  nodeSelector: {}
  tolerations: []

router:
  image: docker.io/library/haproxy:2.6 # everyNode needs bash and getent in it, so not the Alpine variant
  replicas: 2
  # A node does not see a batch delete or a listing that another node relayed, nor the writes made while it was away.
  # With this on, a read that does not come from a sidecar is revalidated with the upstream, so none of that matters.
  # With it off, such a read may rely on an answer as old as config.freshness allows. See docs/deployment.md.
  confirmReads: true
  resources:
    requests: { cpu: "1", memory: 1536Mi }
    limits: { memory: 1536Mi }
  nodeSelector: {}
  tolerations: []

clusterDomain: cluster.local

networkPolicy:
  enabled: true
  clients: # who may reach the S3 endpoint and the shared cache; default: the pods of this namespace
    - podSelector: {}
  scrapers: # who may reach /metrics; default: any pod
    - namespaceSelector: {}

# These two need the Prometheus Operator.
serviceMonitor:
  enabled: false
  labels: {}
prometheusRule:
  enabled: false
  labels: {}
