apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: every-stateful-set
spec:
  template:
    spec:
      containers:
        - name: ebb
          envFrom:
            - configMapRef: {name: ebb-backups}
          volumeMounts:
            - {name: backup-access, mountPath: /etc/ebb-backups, readOnly: true}
      volumes:
        - name: backup-access
          secret: {secretName: ebb-backups, defaultMode: 0440}
