# Three nodes, each with every role.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: ebb
resources:
  - ../../base
  - nodes.yaml
components:
  - ../../components/member
images:
  - {name: ebb, newName: ebb, newTag: 0.1.0}
configMapGenerator:
  - name: ebb
    behavior: merge
    literals:
      # These form the cluster. Later members join through them, so the list stays as it is.
      - >-
        initial-members=ebb-0=ebb-0.ebb-members:7701,
        ebb-1=ebb-1.ebb-members:7701,
        ebb-2=ebb-2.ebb-members:7701
