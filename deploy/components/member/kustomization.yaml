# Completes an overlay's workloads, each of which has a container named ebb.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - path: pod.yaml
    target:
      kind: StatefulSet|Deployment
  - path: gateway.yaml
    target:
      kind: StatefulSet|Deployment
      labelSelector: ebb/gateway=true
  - path: stateful.yaml
    target:
      kind: StatefulSet
