apiVersion: apps/v1
kind: Deployment
metadata:
  name: ebb-gateway
  labels:
    app.kubernetes.io/name: ebb
    app.kubernetes.io/component: gateway
    ebb/gateway: "true"
spec:
  replicas: 2
  selector:
    matchLabels:
      app.kubernetes.io/name: ebb
      app.kubernetes.io/component: gateway
  template:
    metadata:
      labels:
        app.kubernetes.io/name: ebb
        app.kubernetes.io/component: gateway
    spec:
      containers:
        - name: ebb
          env:
            - {name: EBB_NODE__ROLES, value: "gateway"}
          resources:
            requests: {cpu: 500m, memory: 1Gi}
            limits: {memory: 1Gi}
      volumes:
        - name: data
          emptyDir: {}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: ebb-gateway
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: ebb
      app.kubernetes.io/component: gateway
