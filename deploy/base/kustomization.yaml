# What every overlay has, apart from its workloads.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - services.yaml
  - network-policy.yaml
  - rollout-policy.yaml
# The name gets a hash of the content, so that a changed setting restarts the pods.
configMapGenerator:
  - name: ebb
    files: [ebb.toml]
