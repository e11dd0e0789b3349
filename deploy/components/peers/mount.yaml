apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: every-workload
spec:
  template:
    spec:
      containers:
        - name: ebb
          env:
            - {name: EBB_SECURITY__PEERS_FILE, value: /etc/ebb-peers/peers.toml}
          volumeMounts:
            - {name: peers, mountPath: /etc/ebb-peers, readOnly: true}
      volumes:
        - name: peers
          configMap: {name: ebb-peers}
