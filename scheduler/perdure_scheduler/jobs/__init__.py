"""Jobs as a service: stored in etcd, split among replicas, and streamed to sidecars."""
