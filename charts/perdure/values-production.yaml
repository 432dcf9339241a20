# A starting point for production, which docs/guides/production.md explains:
#   helm install perdure charts/perdure -f charts/perdure/values-production.yaml ...

networkPolicy:
  enabled: true

operator:
  # For each sidecar whose pod asks for none. It is never more than the pod's own limit.
  sidecarRequests: {cpu: 100m, memory: 128Mi}
  resources:
    requests: {cpu: 100m, memory: 256Mi}

# No CPU limits: a throttled scheduler or etcd member loses its lease.
scheduler:
  replicas: 3
  resources:
    requests: {cpu: 250m, memory: 256Mi}

etcd:
  replicas: 3
  resources:
    requests: {cpu: 250m, memory: 512Mi}
