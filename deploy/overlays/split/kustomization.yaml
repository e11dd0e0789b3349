# Each service in pods of its own.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: ebb
resources:
  - ../../base
  - control.yaml
  - vnode.yaml
  - gateway.yaml
  - sweeper.yaml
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
        initial-members=ebb-control-0=ebb-control-0.ebb-members:7701,
        ebb-control-1=ebb-control-1.ebb-members:7701,
        ebb-control-2=ebb-control-2.ebb-members:7701,
        ebb-vnode-0=ebb-vnode-0.ebb-members:7701,
        ebb-vnode-1=ebb-vnode-1.ebb-members:7701,
        ebb-vnode-2=ebb-vnode-2.ebb-members:7701
