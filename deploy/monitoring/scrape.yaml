# For scrape_config_files in Prometheus's configuration.
scrape_configs:
  - job_name: ebb
    scheme: https
    tls_config:
      # ca.crt of the Secret ebb-tls.
      ca_file: /etc/prometheus/ebb/ca.crt
      server_name: ebb
    kubernetes_sd_configs:
      - role: pod
        selectors:
          - {role: pod, label: app.kubernetes.io/name=ebb}
    relabel_configs:
      - {source_labels: [__meta_kubernetes_pod_container_port_name], regex: http|aae-http, action: keep}
      - {source_labels: [__meta_kubernetes_namespace], target_label: namespace}
      - {source_labels: [__meta_kubernetes_pod_name], target_label: pod}
      - {source_labels: [__meta_kubernetes_pod_container_name], target_label: container}
