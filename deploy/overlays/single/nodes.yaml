apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: ebb
  labels:
    app.kubernetes.io/name: ebb
    app.kubernetes.io/component: node
    ebb/gateway: "true"
spec:
  replicas: 3
  selector:
    matchLabels:
      app.kubernetes.io/name: ebb
      app.kubernetes.io/component: node
  template:
    metadata:
      labels:
        app.kubernetes.io/name: ebb
        app.kubernetes.io/component: node
    spec:
      containers:
        - name: ebb
          env:
            - {name: EBB_NODE__ROLES, value: "gateway,vnode,aae,sweeper,control,repl"}
          resources:
            requests: {cpu: 500m, memory: 2Gi}
            limits: {memory: 2Gi}
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 20Gi}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: ebb
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: ebb
      app.kubernetes.io/component: node
