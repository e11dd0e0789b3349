apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: ebb-backups
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 100Gi}
