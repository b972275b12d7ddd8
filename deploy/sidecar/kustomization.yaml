# Adds Nearside to every Job, Deployment, StatefulSet and DaemonSet labelled `nearside/sidecar: "true"`.
# Needs Kubernetes 1.29 or later. docs/deployment.md shows its use.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component

configMapGenerator:
  - name: nearside
    literals:
      - NEARSIDE_UPSTREAMS__DEFAULT__URL=s3://
      # The kubelet and Prometheus cannot reach a loopback listener. From outside the pod, this one answers only
      # /healthz, /readyz and /metrics. The S3 endpoint stays on loopback. [::] is IPv4 and IPv6.
      - NEARSIDE_SERVER__ADMIN_LISTEN=[::]:9801
      # The memory limit and the volume's size in sidecar.yaml follow from these two. They fit a default EKS node.
      - NEARSIDE_CACHE__MEMORY=1GiB
      - NEARSIDE_CACHE__DISK=8GiB
      - NEARSIDE_CACHE__DISK_PATH=/var/cache/nearside/blocks
      - NEARSIDE_LOG__FORMAT=json
      # A request that is signed with a key that cannot be the pod's is meant for another store, or another identity.
      - NEARSIDE_AUTH__OTHER_KEYS=refuse
      # To start warm, add NEARSIDE_PREFETCH__TRACE=s3://BUCKET/KEY.
      # To use a shared cache, add NEARSIDE_SHARED_CACHE__URL=http://nearside.NAMESPACE.svc:9810, and put its key in
      # the Secret: see docs/deployment.md.

patches:
  - path: sidecar.yaml
    target:
      kind: (Job|Deployment|StatefulSet|DaemonSet)
      labelSelector: nearside/sidecar=true
