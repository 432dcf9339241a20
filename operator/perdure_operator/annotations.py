"""What a pod's `dapr.io/*` annotations say about who it is. Pods are plain API objects.

Admission and the issuing of certificates both ask here, so they cannot disagree.
"""

from collections.abc import Mapping
from typing import Any

from perdure.units import TRUE

PREFIX = "dapr.io/"
SIDECAR = "daprd"
"""The injected container's name, which scripts written for Dapr pass to `kubectl logs -c`."""
TOKEN_AUDIENCE = "perdure.io/operator"


def annotations_of(pod: Mapping[str, Any]) -> dict[str, str]:
    """The `dapr.io/*` annotations, without that prefix or space around their values."""
    annotations = (pod.get("metadata") or {}).get("annotations") or {}
    return {
        name.removeprefix(PREFIX): (value or "").strip()
        for name, value in annotations.items()
        if name.startswith(PREFIX)
    }


def is_enabled(pod: Mapping[str, Any]) -> bool:
    return annotations_of(pod).get("enabled", "").lower() in TRUE


def app_id_of(pod: Mapping[str, Any]) -> str:
    """The annotation, or else the pod's name. Empty while the pod has neither."""
    return annotations_of(pod).get("app-id") or (pod.get("metadata") or {}).get("name") or ""


def configuration_of(pod: Mapping[str, Any]) -> str | None:
    return annotations_of(pod).get("config") or None
