"""The settings of `perdure operator`."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import timedelta
from pathlib import Path


@dataclass(frozen=True, slots=True, kw_only=True)
class OperatorSettings:
    """One operator replica's flags and environment, which never change while it runs.

    The command builds it, and the webhook, the PKI, delivery and the reconciler read it.
    """

    namespace: str = "perdure-system"
    """The control plane's own namespace."""
    pod_name: str = "perdure-operator"
    """Identifies this replica in a Configuration's status."""
    sidecar_image: str = ""
    sidecar_image_pull_policy: str = "IfNotPresent"
    sidecar_requests: Mapping[str, str] = field(default_factory=dict)
    """The `cpu` and `memory` that a sidecar requests if its pod does not say."""
    scheduler_host_address: str = ""
    """HOST:PORT of each scheduler, separated by commas, as a sidecar's flag takes them."""
    scheduler_replica_count: int = 1
    namespace_selector: str = ""
    """A label selector for the namespaces that are served. Empty means all."""
    native_sidecar: bool = True
    beside_dapr: bool = False
    """Whether Dapr serves the same namespaces, so that most Configurations are not Perdure's."""
    webhook_port: int = 9443
    delivery_port: int = 6500
    healthz_port: int = 8080
    metrics_port: int = 9090
    listen_address: str = "127.0.0.1"
    kubeconfig: Path | None = None
    """None means the pod's service account."""
    certificate_lifetime: timedelta = timedelta(hours=24)
    cluster_domain: str = "cluster.local"
    work_dir: Path = Path("/tmp/perdure")
