image:
  repository: "" # required: where you pushed the image of deploy/Containerfile
  tag: "" # default: the chart's appVersion

upstream: s3:// # a Secret named `nearside` in the pod's namespace may hold further settings, as variables

# The shared cache of a pod that has no annotation nearside/shared-cache, such as http://nearside.NAMESPACE.svc:9810.
# Its key is ACCESS_KEY_ID and SECRET_ACCESS_KEY in the Secret `nearside-shared` of the pod's namespace.
sharedCache: ""

# The sizes of a pod that has no annotation nearside/memory or nearside/disk. Its limits follow from them.
memory: 1Gi
disk: 8Gi # on an emptyDir; "0" for no disk tier
cpu: 500m # a request; there is no limit, unless a pod has the annotation nearside/cpu-limit
