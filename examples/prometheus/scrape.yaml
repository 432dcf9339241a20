# Jobs for a Prometheus that runs without the Prometheus Operator.
# Its service account needs the rights to list and watch pods.
scrape_configs:
  # Perdure's sidecars and Dapr's. A pod that has both gives two targets.
  - job_name: sidecars
    kubernetes_sd_configs:
      - role: pod
        selectors:
          - {role: pod, label: dapr.io/sidecar-injected=true, field: status.phase=Running}
    relabel_configs:
      - source_labels: [__meta_kubernetes_pod_label_dapr_io_metrics_enabled]
        regex: "false"
        action: drop
      - source_labels: [__meta_kubernetes_pod_container_port_name]
        regex: dapr-metrics|perdure-metrics
        action: keep
      # The metrics have a `namespace` label of their own.
      - source_labels: [__meta_kubernetes_pod_name]
        target_label: pod

  # The schedulers and the operator.
  - job_name: perdure
    kubernetes_sd_configs:
      - role: pod
        selectors:
          - {role: pod, label: app.kubernetes.io/name=perdure, field: status.phase=Running}
    relabel_configs:
      - source_labels: [__meta_kubernetes_pod_container_port_name]
        regex: metrics
        action: keep
      - source_labels: [__meta_kubernetes_pod_name]
        target_label: pod
