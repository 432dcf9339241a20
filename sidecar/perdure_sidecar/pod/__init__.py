"""A sidecar in a Kubernetes pod, which gets its identity and manifests from the operator."""
