apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - job.yaml
components:
  - ../sidecar
images:
  - name: nearside
    newName: registry.example.com/nearside # where you pushed it
