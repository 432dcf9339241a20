"""Computes a Configuration's status. Every replica gets the same result from the same inputs."""

import json
import zlib
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence

from perdure.limits import ACTIVITY, WORKFLOW, effective_limit
from perdure.manifests import Configuration, delivered
from perdure.manifests.problems import quoted
from perdure.manifests.schema.configuration import FAST_PATH, FAST_PATH_WITH_LIMITS, WORKFLOW_GATES
from perdure.manifests.schema.workflow import settings_in_words
from perdure.manifests.source import annotation
from perdure_operator.catalog import version_of
from perdure_operator.events import Notice
from perdure_operator.kube import Object
from perdure_operator.review import offload_problems, review

MAX_LISTED = 20
MAX_PODS = 500
"""How many pods one replica names for one set of feature gates. The rest are only counted."""
_MAX_MESSAGE_LENGTH = 1000
_DO_NOT_RESTART = "Correct the Configuration before you restart a pod."


def grouped(
    sidecars: Iterable[tuple[str, frozenset[str]]], components_changed: Container[str] = ()
) -> list[Object]:
    """One replica's entry in `status.operators`, from each pod's name and gates."""
    pods: dict[tuple[tuple[str, ...], bool], list[str]] = {}
    for pod, gates in sidecars:
        key = tuple(_workflow_gates(gates)), pod in components_changed
        pods.setdefault(key, []).append(pod)
    return [
        {"gates": list(gates), "pods": sorted(names)[:MAX_PODS]}
        | ({"unlisted": len(names) - MAX_PODS} if len(names) > MAX_PODS else {})
        | ({"componentsChanged": True} if changed else {})
        for (gates, changed), names in sorted(pods.items())
    ]


def last_good(resource: Object) -> Object | None:
    """The resource as it was at the last generation that its status records as accepted."""
    try:
        kept = json.loads(resource["status"]["lastGood"])
        if kept["format"] != 1:
            return None
        origin = {"uid": kept["uid"], "generation": int(kept["generation"])}
        if annotations := dict(kept.get("annotations", {})):
            origin["annotations"] = {name: str(text) for name, text in annotations.items()}
        metadata = {k: v for k, v in resource["metadata"].items() if k != "annotations"}
        return resource | {"metadata": metadata | origin, "spec": kept["spec"]}
    except (KeyError, TypeError, ValueError):
        return None


def status_of(
    written: Object,
    good: Object | None,
    components: Sequence[delivered.Resource],
    operators: Mapping[str, list[Object]],
    scheduler_replicas: int,
    now: str,
    beside_daprd: bool = False,
    uninjected: Sequence[str] = (),
) -> Object:
    """`written` is the resource with its current status, and `good` its last valid version."""
    reviewed, generation = review(written, beside_daprd), written["metadata"]["generation"]
    unusable, warnings = offload_problems(written, reviewed.configuration, components)
    unresolved = [*_unresolved(reviewed.configuration, components), *unusable]
    status: Object = {
        "observedGeneration": generation,
        "problems": (reviewed.problems + unusable)[:MAX_LISTED],
        "warnings": (reviewed.warnings + warnings)[:MAX_LISTED],
        "unresolvedReferences": unresolved[:MAX_LISTED],
        "operators": {name: groups for name, groups in operators.items() if groups},
    }
    if problems := status["problems"]:
        outcome = "No sidecar can start on it."
        if good and version_of(good) != version_of(written):
            outcome += f" {_version_label(good)} stays in effect."
        accepted = False, "Refused", f"{outcome} {' '.join(problems)}"
    else:
        accepted = True, "Accepted", f"{_version_label(written)} is in effect."
    conditions = {
        "Accepted": accepted,
        "ReferencesResolved": (False, "UnresolvedReference", " ".join(unresolved))
        if unresolved
        else (True, "Resolved", "Every Component that is named exists."),
    }
    if good:
        configuration = review(good, beside_daprd).configuration
        status |= _in_effect(configuration, operators, scheduler_replicas, bool(problems))
        origin = {key: good["metadata"][key] for key in ("uid", "generation")}
        kept = {"format": 1, **origin, "spec": good.get("spec")}
        if annotations := delivered.own_annotations(good):
            kept["annotations"] = annotations
        status["lastGood"] = json.dumps(kept, sort_keys=True, separators=(",", ":"))
        conditions["SidecarsCurrent"] = _sidecars_current(status["sidecars"], bool(problems))
    if uninjected:
        status["podsWithoutSidecar"] = list(uninjected[:MAX_LISTED])
        advice = (
            f"These pods ask for a sidecar and have none. Replace {_abbreviate(uninjected, 5)}."
        )
        conditions["SidecarsInjected"] = False, "SidecarMissing", advice
    before = {each.get("type"): each for each in written.get("status", {}).get("conditions", ())}
    status["conditions"] = []
    for kind, (holds, reason, message) in conditions.items():
        earlier = before.get(kind, {})
        since = earlier.get("lastTransitionTime") if earlier.get("status") == str(holds) else None
        status["conditions"].append(
            {"type": kind, "status": str(holds), "reason": reason}
            | {"message": message[:_MAX_MESSAGE_LENGTH], "observedGeneration": generation}
            | {"lastTransitionTime": since or now}
        )
    return {key: value for key, value in status.items() if value}


def notices(before: Object, after: Object) -> Iterator[Notice]:
    """What changed between two statuses."""
    earlier = {each.get("type"): each for each in before.get("conditions", ())}
    for condition in after["conditions"]:
        kind, holds = condition["type"], condition["status"] == "True"
        old = earlier.get(kind, {"status": "True"})
        # The pods to restart change at every step of a rollout, so only its ends are posted.
        reworded = kind == "Accepted" or (kind == "ReferencesResolved" and not holds)
        compared = ("status", "message") if reworded else ("status",)
        if any(old.get(key) != condition[key] for key in compared):
            message = condition["message"]
            if kind == "Accepted" and holds:
                message += " Limits: {limits}. Retention: {retention}.".format(**after["summary"])
            yield Notice("Normal" if holds else "Warning", condition["reason"], message)
    fast_path = after.get("fastPath")
    if fast_path and fast_path["reason"] != before.get("fastPath", {}).get("reason", "NotEnabled"):
        kind = "Warning" if fast_path["reason"] == "LimitsConfigured" else "Normal"
        yield Notice(kind, f"FastPath{fast_path['state']}", fast_path["message"])
    if after.get("warnings") and after["warnings"] != before.get("warnings"):
        yield Notice("Warning", "Doubtful", "; ".join(after["warnings"])[:_MAX_MESSAGE_LENGTH])


def _version_label(resource: Object) -> str:
    """Editing an annotation keeps the generation, so a checksum tells its versions apart."""
    label = f"Generation {resource['metadata']['generation']}"
    if text := delivered.own_annotations(resource).get(annotation.WORKFLOW):
        checksum = zlib.crc32(text.encode())
        label += f" with the annotation {annotation.WORKFLOW} (checksum {checksum:08x})"
    return label


def _workflow_gates(gates: Iterable[str]) -> list[str]:
    return sorted(set(gates).intersection(WORKFLOW_GATES))


def _in_effect(
    configuration: Configuration,
    operators: Mapping[str, list[Object]],
    scheduler_replicas: int,
    refused: bool,
) -> Object:
    """While the written version is `refused`, a restarted sidecar would not start again."""
    # A sidecar that has just moved is listed by two replicas.
    pods: dict[str, Object] = {}
    unlisted: list[tuple[Object, int]] = []
    for name in sorted(operators):
        for group in operators[name]:
            pods |= dict.fromkeys(group.get("pods", ()), group)
            if group.get("unlisted"):
                unlisted.append((group, group["unlisted"]))
    groups = [*((group, 1) for group in pods.values()), *unlisted]
    running = [(group.get("gates", []), count) for group, count in groups]
    wanted = _workflow_gates(configuration.enabled_features())

    def is_outdated(group: Object) -> bool:
        differs = group.get("gates", []) != wanted or group.get("componentsChanged")
        return bool(differs) and not refused

    limits = list(_limits(configuration, scheduler_replicas))
    periods = configuration.spec.workflow.state_retention_policy.periods()
    kept = [f"{ending}={period}" for ending, period in periods.items() if period]
    return {
        "fastPath": _fast_path(configuration, running, refused),
        "limits": limits,
        "policies": list(_policies(configuration)),
        "retention": {ending: period or "forever" for ending, period in periods.items()},
        "sidecars": {
            "running": sum(count for _, count in running),
            "needRestart": sum(count for group, count in groups if is_outdated(group)),
            "podsToRestart": sorted(pod for pod in pods if is_outdated(pods[pod]))[:MAX_LISTED],
        },
        "summary": {
            "limits": _abbreviate([_limit_label(limit) for limit in limits], 3) or "none",
            "retention": ",".join(kept) or "forever",
        },
    }


def _fast_path(
    configuration: Configuration, running: Sequence[tuple[list[str], int]], refused: bool
) -> Object:
    """A sidecar keeps the gates that it started with, and takes limits as they change."""
    limited = configuration.workflow.has_global_limits
    total = sum(count for _, count in running)
    fast = sum(
        count
        for gates, count in running
        if FAST_PATH in gates and (not limited or FAST_PATH_WITH_LIMITS in gates)
    )
    if fast != (total if configuration.fast_path else 0):
        state = "On" if fast == total else "Mixed" if fast else "Off"
        which = "the others to turn it on" if configuration.fast_path else "those to turn it off"
        reason, advice = (
            ("Refused", _DO_NOT_RESTART) if refused else ("RestartNeeded", f"Restart {which}.")
        )
        message = (
            f"The fast path is on in {fast} of {total} sidecars, as gates are read at the start. "
            f"{advice}"
        )
    elif configuration.fast_path:
        state, reason, message = "On", "Enabled", f"{FAST_PATH} is enabled."
    elif configuration.enabled(FAST_PATH):
        state, reason = "Off", "LimitsConfigured"
        message = (
            f"{FAST_PATH} is enabled, but global or per-name limits switch it off. Remove them, "
            f"or enable {FAST_PATH_WITH_LIMITS} to have both."
        )
    else:
        state, reason, message = "Off", "NotEnabled", f"{FAST_PATH} is not enabled."
    return {"state": state, "reason": reason, "message": message}


def _limits(configuration: Configuration, scheduler_replicas: int) -> Iterator[Object]:
    flow = configuration.workflow
    for kind, total, by_name in (
        (WORKFLOW, flow.global_max_concurrent_workflows, flow.workflow_limits),
        (ACTIVITY, flow.global_max_concurrent_activities, flow.activity_limits),
    ):
        for name, limit in (("", total), *by_name.items()):
            if limit:
                shares = min(limit, scheduler_replicas)
                effective = effective_limit(limit, scheduler_replicas)
                yield (
                    {"kind": kind, "scope": "app", "configured": limit, "effective": effective}
                    | {"shares": shares, "share": effective // shares}
                    | ({"name": name} if name else {})
                )
    for kind, limit in (
        (WORKFLOW, flow.max_concurrent_workflows),
        (ACTIVITY, flow.max_concurrent_activities),
    ):
        if limit:
            yield {"kind": kind, "scope": "sidecar", "configured": limit, "effective": limit}


def _policies(configuration: Configuration) -> Iterator[Object]:
    flow = configuration.spec.workflow
    for kind, entries in ((WORKFLOW, flow.workflow_policies), (ACTIVITY, flow.activity_policies)):
        for entry in entries:
            yield {"kind": kind, "name": entry.name, "settings": settings_in_words(entry)}


def _limit_label(limit: Object) -> str:
    covered = limit.get("name") or {WORKFLOW: "workflows", ACTIVITY: "activities"}[limit["kind"]]
    each = "/sidecar" if limit["scope"] == "sidecar" else ""
    return f"{quoted(covered)[1:-1]}={limit['effective']}{each}"


def _abbreviate(items: Sequence[str], most: int, total: int | None = None) -> str:
    rest = (len(items) if total is None else total) - len(items[:most])
    return ",".join(items[:most]) + (f" and {rest} more" if rest else "")


def _sidecars_current(sidecars: Object, refused: bool) -> tuple[bool, str, str]:
    if refused:
        return True, "SidecarsCurrent", _DO_NOT_RESTART
    if not sidecars["needRestart"]:
        return True, "SidecarsCurrent", "No connected sidecar needs a restart."
    pods = _abbreviate(sidecars["podsToRestart"], 5, sidecars["needRestart"])
    return False, "RestartNeeded", f"A feature gate or a Component has changed. Restart {pods}."


def _unresolved(
    configuration: Configuration, components: Sequence[delivered.Resource]
) -> Iterator[str]:
    types = {each["metadata"]["name"]: each.get("spec", {}).get("type", "") for each in components}
    references: list[tuple[str, str, tuple[str, ...]]] = [
        (f"secrets.scopes[{index}].storeName", scope.store_name, ("secretstores.",))
        for index, scope in enumerate(configuration.spec.secrets.scopes)
        if scope.store_name != "kubernetes"  # It is there without a manifest.
    ]
    # With the gate on, these have been checked in full.
    if (offload := configuration.spec.workflow.payload_offload) and not configuration.offload:
        path = "workflow.payloadOffload"
        if offload.component:
            references.append((f"{path}.component", offload.component, ("state.", "bindings.")))
        if offload.crypto:
            references.append((f"{path}.crypto.component", offload.crypto.component, ("crypto.",)))
    for path, name, prefixes in references:
        if name not in types:
            yield (
                f"spec.{path}: this namespace has no Component {quoted(name)}. "
                "Apply one, or correct the name."
            )
        elif not types[name].lower().startswith(prefixes):
            yield (
                f"spec.{path}: the Component {quoted(name)} is of type {quoted(types[name])}. "
                f"Name one of type {' or '.join(f'{prefix}*' for prefix in prefixes)}."
            )
