# Values for a first try of the shared tier: it fits two machines of 2 CPUs, 4 GiB and a 20 GiB disk, as EKS gives by default.
nodes:
  replicas: 2
  memoryGiB: 1
  cpu: 500m
router:
  resources:
    requests: { cpu: 250m, memory: 256Mi }
