# Optional: lets peer clusters in. It needs the config map ebb-peers, with the key `peers.toml`.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - path: mount.yaml
    target:
      kind: StatefulSet|Deployment
