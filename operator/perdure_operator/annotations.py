"""What a pod's annotations and containers say about who it is. Pods are plain API objects.

Admission and the issuing of certificates both ask here, so they cannot disagree.
"""

from collections.abc import Iterator, Mapping
from typing import Any

from perdure.units import TRUE

PREFIX = "dapr.io/"
OWN_PREFIX = "perdure.io/"
SIDECAR = "daprd"
"""The injected container's name, which scripts written for Dapr pass to `kubectl logs -c`."""
SIDECAR_BESIDE_DAPRD = "perdure"
"""Its name in a pod where Dapr's own container has the usual one."""
TRUST_ANCHORS = "PERDURE_TRUST_ANCHORS"
TOKEN_AUDIENCE = "perdure.io/operator"
IMPORT = "import-from-dapr"


def annotations_of(pod: Mapping[str, Any], prefix: str = PREFIX) -> dict[str, str]:
    """Those with the prefix, without it and without space around their values."""
    annotations = (pod.get("metadata") or {}).get("annotations") or {}
    return {
        name.removeprefix(prefix): (value or "").strip()
        for name, value in annotations.items()
        if name.startswith(prefix)
    }


def is_on(pod: Mapping[str, Any], prefix: str, name: str) -> bool:
    return annotations_of(pod, prefix).get(name, "").lower() in TRUE


def is_enabled(pod: Mapping[str, Any]) -> bool:
    """`perdure.io/enabled` decides if it is set, and otherwise `dapr.io/enabled` does."""
    is_set = annotations_of(pod, OWN_PREFIX).get("enabled")
    return is_on(pod, OWN_PREFIX if is_set else PREFIX, "enabled")


def app_id_of(pod: Mapping[str, Any]) -> str:
    """The annotation, or else the pod's name. Empty while the pod has neither."""
    return annotations_of(pod).get("app-id") or (pod.get("metadata") or {}).get("name") or ""


def configuration_of(pod: Mapping[str, Any]) -> str | None:
    own = annotations_of(pod, OWN_PREFIX) if is_beside_daprd(pod) else {}
    return own.get("config") or annotations_of(pod).get("config") or None


def containers_of(pod: Mapping[str, Any]) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each container with its JSON path, in the order in which they start."""
    for field in ("initContainers", "containers"):
        for index, container in enumerate((pod.get("spec") or {}).get(field) or ()):
            yield f"/spec/{field}/{index}", container


def sidecar_name(pod: Mapping[str, Any]) -> str | None:
    """The name of the container that Perdure injected, if the pod has one."""
    for _, container in containers_of(pod):
        name, variables = container.get("name"), container.get("env") or ()
        if name in (SIDECAR, SIDECAR_BESIDE_DAPRD) and any(
            variable.get("name") == TRUST_ANCHORS for variable in variables
        ):
            return str(name)
    return None


def is_beside_daprd(pod: Mapping[str, Any]) -> bool:
    return sidecar_name(pod) == SIDECAR_BESIDE_DAPRD
