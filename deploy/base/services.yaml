# For clients.
apiVersion: v1
kind: Service
metadata:
  name: ebb
  labels:
    app.kubernetes.io/name: ebb
spec:
  selector:
    app.kubernetes.io/name: ebb
    ebb/gateway: "true"
  ports:
    - {name: grpc, port: 7700, targetPort: grpc}
---
# Gives each pod of a StatefulSet the name POD.ebb-members.
apiVersion: v1
kind: Service
metadata:
  name: ebb-members
  labels:
    app.kubernetes.io/name: ebb
spec:
  clusterIP: None
  # Members have to find each other to become ready.
  publishNotReadyAddresses: true
  selector:
    app.kubernetes.io/name: ebb
  ports:
    - {name: cluster, port: 7701, targetPort: cluster}
