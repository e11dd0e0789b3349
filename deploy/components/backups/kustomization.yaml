# Optional: one volume at /backups that all pods share.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources:
  - claim.yaml
patches:
  - path: mount.yaml
    target:
      kind: StatefulSet|Deployment
