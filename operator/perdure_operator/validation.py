"""Decides whether a Configuration may be stored, so that `kubectl apply` reports its mistakes.

Only what is wrong in the resource itself is refused. Whether its Components exist is left to the
status, so that files can be applied in any order.
"""

from perdure.logs import printable
from perdure.manifests.delivered import essentials, own_annotations
from perdure_operator.kube import Object
from perdure_operator.review import review

MAX_REPORTED = 20


def validate(request: Object, beside_dapr: bool) -> Object:
    """Takes an AdmissionReview's request, and returns its response without the uid."""
    resource, before = request.get("object") or {}, request.get("oldObject")
    if resource.get("kind") != "Configuration" or (beside_dapr and not own_annotations(resource)):
        return {"allowed": True}
    # One that was stored while the operator was down must not block labels or finalizers.
    if before and essentials(before) == essentials(resource):
        return {"allowed": True}
    reviewed = review(resource, beside_dapr)
    response: Object = {"allowed": not reviewed.problems, "warnings": _shown(reviewed.warnings)}
    if reviewed.problems:
        response["status"] = {"code": 400, "message": "\n".join(_shown(reviewed.problems))}
    return response


def _shown(findings: list[str]) -> list[str]:
    rest = len(findings) - MAX_REPORTED
    return [*map(printable, findings[:MAX_REPORTED]), *([f"And {rest} more."] if rest > 0 else [])]
