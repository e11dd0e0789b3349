# Optional: scheduled backups in S3. It needs the secret ebb-backups, with the keys `key` and `credentials`.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
configMapGenerator:
  - name: ebb-backups
    envs: [settings.env]
patches:
  - path: access.yaml
    target:
      kind: StatefulSet
