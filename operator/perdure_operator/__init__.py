"""The Kubernetes operator: the only part of Perdure that talks to the Kubernetes API."""
