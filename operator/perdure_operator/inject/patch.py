"""Computes the JSON patch that gives a pod its sidecar. It does no I/O."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from perdure.units import parse_bool
from perdure_operator.annotations import PREFIX, SIDECAR, annotations_of, app_id_of
from perdure_operator.inject import values
from perdure_operator.inject.container import (
    IDENTITY_VOLUME,
    SCRATCH_VOLUME,
    TRUST_ANCHORS,
    Object,
    SidecarPlan,
    sidecar_volumes,
)
from perdure_operator.inject.values import Annotations, Refusal, refusal
from perdure_operator.settings import OperatorSettings

_APP_PROTOCOLS = values.one_of("http", "https", "grpc", "grpcs", "h2c")


class Injection(NamedTuple):
    """The JSON patch for one pod, and the warnings that the webhook returns with it.

    The patch is empty if the pod wants no sidecar or already has everything.
    """

    patch: list[Object]
    warnings: list[str]


def inject(pod: Object, settings: OperatorSettings, trust_anchors: str) -> Injection:
    """Raises `Refusal`. For a pod that was injected before, it adds only what is missing."""
    annotations = Annotations(annotations_of(pod))
    if not annotations.read("enabled", parse_bool, False):
        return Injection([], [])
    spec = pod.get("spec") or {}
    containers = dict(_containers(spec))
    place = next((path for path, each in containers.items() if each.get("name") == SIDECAR), None)
    apps = {
        path: each
        for path, each in containers.items()
        if path != place and _runs_with_sidecar(path, each)
    }

    app_id = _app_id(pod, annotations)
    plan = SidecarPlan(annotations, app_id, spec, list(apps.values()), settings, trust_anchors)
    native = annotations.read("enable-native-sidecar", parse_bool, settings.native_sidecar)
    for_apps = {
        "DAPR_HTTP_PORT": str(plan.ports["dapr-http"]),
        "DAPR_GRPC_PORT": str(plan.ports["dapr-grpc"]),
        "APP_PROTOCOL": annotations.read("app-protocol", _APP_PROTOCOLS, "http"),
    }
    labels = {
        f"{PREFIX}sidecar-injected": "true",
        f"{PREFIX}app-id": app_id,
        f"{PREFIX}metrics-enabled": str(plan.metrics).lower(),
    }

    patch = _set_labels(pod["metadata"], labels)
    for path, app in apps.items():
        defined = [variable.get("name") for variable in app.get("env") or ()]
        missing = [{"name": n, "value": v} for n, v in for_apps.items() if n not in defined]
        patch += _append(app, path, "env", missing)
    if place:
        patch += _refresh_anchors(place, containers[place], trust_anchors)
    else:
        patch += _add_sidecar(spec, plan.container, native)
    return Injection(patch, [*plan.warnings, *_dns_warnings(spec), *annotations.ignored()])


def _containers(spec: Object) -> Iterator[tuple[str, Object]]:
    for field in ("initContainers", "containers"):
        for index, container in enumerate(spec.get(field) or ()):
            yield f"/spec/{field}/{index}", container


def _runs_with_sidecar(path: str, container: Object) -> bool:
    """Ordinary init containers have ended by the time the sidecar starts."""
    return path.startswith("/spec/containers/") or container.get("restartPolicy") == "Always"


def _app_id(pod: Object, annotations: Annotations) -> str:
    if given := annotations.read("app-id", values.app_id, None):
        return given
    # A generated name differs for each pod, and no later pod would find this one's workflows.
    if not (name := app_id_of(pod)):
        raise refusal(
            "app-id",
            "it is missing, and the pod has no fixed name to stand in for it. Set it to the "
            "app's name, in the pod template.",
        )
    try:
        return values.app_id(name)
    except ValueError as error:
        raise refusal("app-id", f"it is missing, and the pod's name {error}") from None


def _add_sidecar(spec: Object, container: Object, native: bool) -> list[Object]:
    for volume in spec.get("volumes") or ():
        if volume.get("name") in (IDENTITY_VOLUME, SCRATCH_VOLUME):
            raise refusal(
                "enabled", f"the sidecar needs the volume name {volume['name']}. Rename the pod's."
            )
    if native:
        added = _append(spec, "/spec", "initContainers", [container | {"restartPolicy": "Always"}])
    else:
        added = _append(spec, "/spec", "containers", [container])
    return added + _append(spec, "/spec", "volumes", sidecar_volumes())


def _refresh_anchors(path: str, container: Object, trust_anchors: str) -> list[Object]:
    """A pod that is restored from a backup may carry another cluster's trust anchors."""
    for index, variable in enumerate(container.get("env") or ()):
        if variable.get("name") == TRUST_ANCHORS:
            wanted = {"name": TRUST_ANCHORS, "value": trust_anchors}
            change = {"op": "replace", "path": f"{path}/env/{index}", "value": wanted}
            return [] if variable == wanted else [change]
    raise Refusal(
        f"{PREFIX}enabled: the pod already has a container named {SIDECAR} that is not Perdure's. "
        "If Dapr's injector added it, exclude this namespace from one of the two injectors. "
        "Otherwise remove that container or this annotation."
    )


def _dns_warnings(spec: Object) -> list[str]:
    policy = spec.get("dnsPolicy", "ClusterFirst")
    if policy == "Default" or (policy == "ClusterFirst" and spec.get("hostNetwork")):
        return [
            "The sidecar needs the cluster's DNS to find Perdure's control plane. Set dnsPolicy "
            "to ClusterFirstWithHostNet."
        ]
    return []


def _set_labels(metadata: Object, labels: dict[str, str]) -> list[Object]:
    present = metadata.get("labels") or {}
    if present | labels == present:
        return []
    return [{"op": "add", "path": "/metadata/labels", "value": present | labels}]


def _append(parent: Object, path: str, field: str, items: Sequence[Object]) -> list[Object]:
    if items and not parent.get(field):
        return [{"op": "add", "path": f"{path}/{field}", "value": list(items)}]
    return [{"op": "add", "path": f"{path}/{field}/-", "value": item} for item in items]
