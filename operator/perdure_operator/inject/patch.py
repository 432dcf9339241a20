"""Computes the JSON patch that gives a pod its sidecar. It does no I/O."""

from collections.abc import Sequence
from typing import NamedTuple

from perdure.units import parse_bool
from perdure_operator.annotations import (
    IMPORT,
    OWN_PREFIX,
    PREFIX,
    SIDECAR,
    TRUST_ANCHORS,
    annotations_of,
    app_id_of,
    containers_of,
    is_on,
    sidecar_name,
)
from perdure_operator.inject import daprd, hooks, values
from perdure_operator.inject.container import (
    IDENTITY_VOLUME,
    SCRATCH_VOLUME,
    Object,
    SidecarPlan,
    sidecar_volumes,
)
from perdure_operator.inject.values import Annotations, AnnotationsBesideDaprd, Refusal
from perdure_operator.settings import OperatorSettings

LABEL = f"{OWN_PREFIX}sidecar"
"""On pods with `perdure.io/enabled`. The chart's admission policy and PodMonitors select by it."""

_APP_PROTOCOLS = values.one_of("http", "https", "grpc", "grpcs", "h2c")
_DRAIN = "drain-seconds"
_NOT_BESIDE_DAPRD = {
    "http-port": f"Dapr tells the app to use port {daprd.HTTP_PORT}",
    "public-port": f"use {OWN_PREFIX}public-port",
}


class Injection(NamedTuple):
    """The JSON patch for one pod, and the warnings that the webhook returns with it.

    The patch is empty if the pod wants no sidecar or already has everything.
    """

    patch: list[Object]
    warnings: list[str]


def inject(pod: Object, settings: OperatorSettings, trust_anchors: str) -> Injection:
    """Raises `Refusal`. For a pod that was injected before, it adds only what is missing."""
    own, annotations = Annotations(pod, OWN_PREFIX), Annotations(pod, PREFIX)
    asked = own.read("enabled", parse_bool, None)
    if asked and is_on(pod, PREFIX, "enabled") and sidecar_name(pod) != SIDECAR:
        return _inject_beside_daprd(pod, settings, trust_anchors)
    if asked is False or not (annotations.read("enabled", parse_bool, False) or asked):
        return Injection([], [])

    spec, apps = pod.get("spec") or {}, _apps(pod, SIDECAR)
    app_id = _app_id(pod, annotations)
    plan = SidecarPlan(
        *(annotations, app_id, spec, list(apps.values()), settings, trust_anchors),
        beside=None,
        imports=own.read(IMPORT, parse_bool, False),
        drain_seconds=own.read(_DRAIN, values.whole_number(0), None),
    )
    native = annotations.read("enable-native-sidecar", parse_bool, settings.native_sidecar)
    protocol = annotations.read("app-protocol", _APP_PROTOCOLS, "http")
    labels = {
        f"{PREFIX}sidecar-injected": "true",
        f"{PREFIX}app-id": app_id,
        f"{PREFIX}metrics-enabled": str(plan.metrics).lower(),
    }
    patch = _set_labels(pod["metadata"], labels | ({LABEL: "alone"} if asked else {}))
    patch += _tell_apps(apps, plan, APP_PROTOCOL=protocol)
    patch += _hold_apps(pod, apps, plan, native, settings)
    patch += _add_or_refresh(pod, plan.container, native, trust_anchors)
    warnings = [*plan.warnings, *_dns_warnings(spec), *annotations.ignored(), *own.ignored()]
    return Injection(patch, warnings)


def _inject_beside_daprd(pod: Object, settings: OperatorSettings, trust_anchors: str) -> Injection:
    """Does its work only once daprd is there, so the order of the two webhooks does not matter.

    Kubernetes calls this webhook again if Dapr's changes the pod later. If Dapr's never does, the
    chart's admission policy finds the label and no sidecar, and refuses the pod.
    """
    patch = _set_labels(pod["metadata"], {LABEL: "beside-daprd"})
    if (found := _find(pod, SIDECAR)) is None:
        return Injection(patch, [])
    path, container = found
    spec, annotations = pod["spec"], AnnotationsBesideDaprd(pod)
    annotations.read("enabled", parse_bool, True)
    apps = _apps(pod, SIDECAR, *filter(None, [sidecar_name(pod)]))
    plan = SidecarPlan(
        *(annotations, _app_id(pod, annotations), spec, list(apps.values())),
        *(settings, trust_anchors),
        beside=container,
        imports=annotations.read(IMPORT, parse_bool, False),
        drain_seconds=annotations.read(_DRAIN, values.whole_number(0), None),
    )
    # Activities call daprd, so it has to outlive Perdure. Native sidecars stop in reverse order,
    # and ordinary containers all at once. Perdure is therefore of the same kind as daprd, which
    # cannot be moved: before 1.18, Dapr's injector would not find it again, and add a second.
    native = container.get("restartPolicy") == "Always"
    hidden = daprd.hidden(container, plan.ports, None if native else plan.stop_seconds)
    if not native and _drains(pod, plan):
        hidden = hooks.held(hidden, plan.ports["public-port"], replaces_sleep=False)
    if hidden != container:
        patch.append({"op": "replace", "path": path, "value": hidden})
    patch += _tell_apps(apps, plan)
    patch += _hold_apps(pod, apps, plan, native, settings)
    patch += _add_or_refresh(pod, plan.container, native, trust_anchors)
    warnings = [*plan.warnings, *annotations.ignored()]
    warnings += [
        f"{PREFIX}{name} is ignored beside daprd: {why}."
        for name, why in _NOT_BESIDE_DAPRD.items()
        if annotations_of(pod).get(name)
    ]
    return Injection(patch, warnings)


def _find(pod: Object, name: str) -> tuple[str, Object] | None:
    return next((found for found in containers_of(pod) if found[1].get("name") == name), None)


def _apps(pod: Object, *sidecars: str) -> dict[str, Object]:
    return {
        path: each
        for path, each in containers_of(pod)
        if each.get("name") not in sidecars and _runs_with_sidecar(path, each)
    }


def _tell_apps(apps: dict[str, Object], plan: SidecarPlan, **more: str) -> list[Object]:
    """Gives each app container the variables that it does not set itself."""
    variables = {
        "DAPR_HTTP_PORT": str(plan.ports["http-port"]),
        "DAPR_GRPC_PORT": str(plan.ports["grpc-port"]),
        **more,
    }
    patch = []
    for path, app in apps.items():
        defined = [variable.get("name") for variable in app.get("env") or ()]
        missing = [{"name": n, "value": v} for n, v in variables.items() if n not in defined]
        patch += _append(app, path, "env", missing)
    return patch


def _drains(pod: Object, plan: SidecarPlan) -> bool:
    """A pod that is restored from a backup keeps the sidecar that it had."""
    found = _find(pod, plan.container["name"])
    return "lifecycle" in (found[1] if found else plan.container)


def _hold_apps(
    pod: Object,
    apps: dict[str, Object],
    plan: SidecarPlan,
    native: bool,
    settings: OperatorSettings,
) -> list[Object]:
    if not _drains(pod, plan):
        return []
    # To sleep for the app, the sidecar has to outlive it, and be of a release that serves the hook.
    can_sleep = native and plan.container["image"] == settings.sidecar_image
    patch, warnings = hooks.hold_apps(apps, plan.ports["public-port"], replaces_sleep=can_sleep)
    plan.warnings += warnings
    return patch


def _runs_with_sidecar(path: str, container: Object) -> bool:
    """Ordinary init containers have ended by the time the sidecar starts."""
    return path.startswith("/spec/containers/") or container.get("restartPolicy") == "Always"


def _app_id(pod: Object, annotations: Annotations) -> str:
    if given := annotations.read("app-id", values.app_id, None):
        return given
    # A generated name differs for each pod, and no later pod would find this one's workflows.
    if not (name := app_id_of(pod)):
        raise annotations.refusal(
            "app-id",
            "it is missing, and the pod has no fixed name to stand in for it. Set it to the "
            "app's name, in the pod template.",
        )
    try:
        return values.app_id(name)
    except ValueError as error:
        raise annotations.refusal("app-id", f"it is missing, and the pod's name {error}") from None


def _add_or_refresh(pod: Object, container: Object, native: bool, anchors: str) -> list[Object]:
    if found := _find(pod, container["name"]):
        return _refresh_anchors(*found, anchors)
    spec = pod.get("spec") or {}
    for volume in spec.get("volumes") or ():
        if volume.get("name") in (IDENTITY_VOLUME, SCRATCH_VOLUME):
            raise Refusal(
                f"{PREFIX}enabled: the sidecar needs the volume name {volume['name']}. Rename the "
                "pod's."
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
    if container["name"] != SIDECAR:
        raise Refusal(
            f"{OWN_PREFIX}enabled: the sidecar needs the container name {container['name']}. "
            "Rename the pod's."
        )
    raise Refusal(
        f"{PREFIX}enabled: the pod already has a container named {SIDECAR} that is not Perdure's. "
        f"If Dapr's injector added it, set both {PREFIX}enabled and {OWN_PREFIX}enabled to run the "
        "two together, or set besideDapr in Perdure's chart to leave such pods to Dapr. Otherwise "
        "remove that container."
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
