"""Decides whether a Configuration or a policy may be stored, so that `kubectl apply` says why not.

Only what is wrong in the resource itself is refused. Whether its Components exist is left to the
status, so that files can be applied in any order.
"""

from perdure.logs import printable
from perdure.manifests.delivered import essentials, own_annotations
from perdure_operator.kube import ACCESS_POLICIES, Object
from perdure_operator.review import policy_problems, review

MAX_REPORTED = 20


def validate(request: Object, beside_dapr: bool) -> Object:
    """Takes an AdmissionReview's request, and returns its response without the uid."""
    resource, before = request.get("object") or {}, request.get("oldObject")
    is_policy = resource.get("kind") == ACCESS_POLICIES.kind
    is_ours = resource.get("kind") == "Configuration" and (
        not beside_dapr or own_annotations(resource)
    )
    if not (is_policy or is_ours):
        return {"allowed": True}
    # One that was stored while the operator was down must not block labels or finalizers.
    if before and essentials(before) == essentials(resource):
        return {"allowed": True}
    if is_policy:  # Beside Dapr it may be for Dapr's apps alone, so it is only warned of.
        found = policy_problems(resource)
        problems, warnings = ([], found) if beside_dapr else (found, [])
    else:
        reviewed = review(resource, beside_dapr)
        problems, warnings = reviewed.problems, reviewed.warnings
    response: Object = {"allowed": not problems, "warnings": _shown(warnings)}
    if problems:
        response["status"] = {"code": 400, "message": "\n".join(_shown(problems))}
    return response


def _shown(findings: list[str]) -> list[str]:
    rest = len(findings) - MAX_REPORTED
    return [*map(printable, findings[:MAX_REPORTED]), *([f"And {rest} more."] if rest > 0 else [])]
