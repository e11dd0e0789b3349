apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: every-workload
spec:
  template:
    spec:
      containers:
        - name: ebb
          volumeMounts:
            - {name: backups, mountPath: /backups}
      volumes:
        - name: backups
          persistentVolumeClaim: {claimName: ebb-backups}
