apiVersion: apps/v1
kind: Deployment
metadata:
  name: ebb-sweeper
  labels:
    app.kubernetes.io/name: ebb
    app.kubernetes.io/component: sweeper
spec:
  replicas: 2
  selector:
    matchLabels:
      app.kubernetes.io/name: ebb
      app.kubernetes.io/component: sweeper
  template:
    metadata:
      labels:
        app.kubernetes.io/name: ebb
        app.kubernetes.io/component: sweeper
    spec:
      containers:
        - name: ebb
          env:
            - {name: EBB_NODE__ROLES, value: "sweeper"}
          resources:
            requests: {cpu: 100m, memory: 512Mi}
            limits: {memory: 512Mi}
      volumes:
        - name: data
          emptyDir: {}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: ebb-sweeper
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: ebb
      app.kubernetes.io/component: sweeper
