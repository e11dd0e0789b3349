apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: ebb-control
  labels:
    app.kubernetes.io/name: ebb
    app.kubernetes.io/component: control
spec:
  replicas: 3
  selector:
    matchLabels:
      app.kubernetes.io/name: ebb
      app.kubernetes.io/component: control
  template:
    metadata:
      labels:
        app.kubernetes.io/name: ebb
        app.kubernetes.io/component: control
    spec:
      containers:
        - name: ebb
          env:
            - {name: EBB_NODE__ROLES, value: "control"}
            - {name: EBB_STORAGE__MEMORY, value: 64MiB}
          resources:
            requests: {cpu: 100m, memory: 512Mi}
            limits: {memory: 512Mi}
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 2Gi}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: ebb-control
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: ebb
      app.kubernetes.io/component: control
