apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: ebb
  labels:
    app.kubernetes.io/name: ebb
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: ebb
  policyTypes: [Ingress]
  ingress:
    # Clients: this namespace, and those with the label.
    - from:
        - podSelector: {}
        - namespaceSelector:
            matchLabels:
              ebb/client: "true"
      ports:
        - port: 7700
    # Members. Add the addresses of peer clusters here.
    - from:
        - podSelector:
            matchLabels:
              app.kubernetes.io/name: ebb
      ports:
        - port: 7701
        - port: 7711
    # Prometheus.
    - from:
        - namespaceSelector:
            matchLabels:
              kubernetes.io/metadata.name: monitoring
      ports:
        - port: 7702
        - port: 7712
