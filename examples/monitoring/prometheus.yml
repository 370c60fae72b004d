# Scrapes `tokensan run --metrics-port 9464`. Keep the job that fits your fleet.
global:
  scrape_interval: 15s
scrape_configs:
  - job_name: tokensan
    static_configs:
      - targets: ["127.0.0.1:9464"]
  - job_name: tokensan-pods  # each pod with a container port named "tokensan"
    kubernetes_sd_configs:
      - role: pod
    relabel_configs:
      - {source_labels: [__meta_kubernetes_pod_container_port_name], regex: tokensan, action: keep}
      - {source_labels: [__meta_kubernetes_pod_name], target_label: instance}
