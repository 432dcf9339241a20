"""Computes a WorkflowAccessPolicy's status. Every replica gets the same from the same inputs."""

from collections.abc import Iterator, Mapping, Sequence

from perdure.manifests.checks.access_policies import may_cover
from perdure.manifests.problems import listed
from perdure_operator.delivery.access_policies import Target
from perdure_operator.events import Notice
from perdure_operator.kube import Object
from perdure_operator.review import policy_problems

MAX_LISTED = 20
_MAX_MESSAGE_LENGTH = 1000


def entry_of(policy: Object, connected: Sequence[Target]) -> Object:
    """One replica's entry in `status.operators`. It is empty if it serves no app in the scopes."""
    covered = [each for each in connected if may_cover(policy.get("scopes"), each.app_id)]
    too_old = [each.pod for each in covered if not each.enforces]
    entry = {
        "running": len(covered),
        "needUpgrade": len(too_old),
        "podsToUpgrade": too_old[:MAX_LISTED],
        "apps": sorted({each.app_id for each in covered}.intersection(_scopes(policy))),
    }
    return entry if covered else {}


def status_of(policy: Object, before: Object, operators: Mapping[str, Object], now: str) -> Object:
    generation, problems = policy["metadata"]["generation"], policy_problems(policy)[:MAX_LISTED]
    entries = [operators[name] for name in sorted(operators)]
    too_old = sorted({pod for entry in entries for pod in entry.get("podsToUpgrade", ())})
    apps = {app for entry in entries for app in entry.get("apps", ())}
    sidecars: Object = {
        "running": sum(entry.get("running", 0) for entry in entries),
        "needUpgrade": sum(entry.get("needUpgrade", 0) for entry in entries),
        "podsToUpgrade": too_old[:MAX_LISTED],
    }
    accepted = True, "Accepted", f"Generation {generation} is valid."
    if problems:
        effect = (
            "A sidecar that has a valid version keeps it. In any other, the calls that no valid "
            "policy allows have to wait."
        )
        accepted = False, "Refused", f"{effect} {' '.join(problems)}"
    if too_old:
        enforced = (
            False,
            "SidecarsTooOld",
            "The sidecars of these pods enforce no policy, and leave their apps open. Restart "
            f"them to upgrade them: {listed(too_old[:MAX_LISTED])}.",
        )
    elif not sidecars["running"]:
        enforced = False, "NoSidecars", "No app in its scopes has a sidecar. Check their spelling."
    elif problems:
        enforced = False, "NotAccepted", "This generation is invalid. No app is left open by that."
    else:
        enforced = True, "Enforced", "Every connected sidecar in its scopes enforces it."
    since = {
        (c["type"], c["status"]): c["lastTransitionTime"] for c in before.get("conditions", ())
    }
    conditions = [
        {"type": kind, "status": str(holds), "reason": reason}
        | {"message": message[:_MAX_MESSAGE_LENGTH], "observedGeneration": generation}
        | {"lastTransitionTime": since.get((kind, str(holds)), now)}
        for kind, (holds, reason, message) in (("Accepted", accepted), ("Enforced", enforced))
    ]
    status = {
        "observedGeneration": generation,
        "conditions": conditions,
        "problems": problems,
        "sidecars": sidecars,
        "scopesWithoutSidecars": sorted(set(_scopes(policy)) - apps)[:MAX_LISTED],
        "operators": dict(operators),
    }
    return {key: value for key, value in status.items() if value}


def notices(before: Object, after: Object) -> Iterator[Notice]:
    """What changed between two statuses. Having no sidecar is usual, and is left to the status."""
    earlier = {each.get("message") for each in before.get("conditions", ())}
    for each in after["conditions"]:
        if each["message"] not in earlier and each["reason"] not in ("NoSidecars", "NotAccepted"):
            kind = "Normal" if each["status"] == "True" else "Warning"
            yield Notice(kind, each["reason"], each["message"])


def _scopes(policy: Object) -> list[str]:
    scopes = policy.get("scopes")
    return [each for each in scopes if isinstance(each, str)] if isinstance(scopes, list) else []
