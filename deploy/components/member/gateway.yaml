apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: every-gateway
spec:
  template:
    metadata:
      labels:
        ebb/gateway: "true"
    spec:
      containers:
        - name: ebb
          env:
            - {name: EBB_SECURITY__TOKENS_FILE, value: /etc/ebb/tokens/tokens.toml}
          ports:
            - {name: grpc, containerPort: 7700}
          # The Service goes on sending connections for a moment after a pod is deleted.
          lifecycle:
            preStop:
              sleep: {seconds: 5}
          volumeMounts:
            - {name: tokens, mountPath: /etc/ebb/tokens, readOnly: true}
      volumes:
        - name: tokens
          secret: {secretName: ebb-tokens, defaultMode: 0440}
