"""WorkflowAccessPolicies, as manifests and as a sidecar holds them."""

from perdure.manifests import WorkflowAccessPolicy
from perdure_sidecar.access_policies import access_of


def policy(*rules, name="guard", namespace=None, **rest):
    metadata = {"name": name} | ({"namespace": namespace} if namespace else {})
    header = {"apiVersion": "dapr.io/v1alpha1", "kind": "WorkflowAccessPolicy"}
    return header | {"metadata": metadata, "spec": {"rules": list(rules)}, **rest}


def may_call(activity, caller="orders", requires=()):
    entry = {"name": activity, "requires": _events(requires)}
    return {"callers": [{"appID": caller}], "activities": [entry]}


def may(operations, workflow="*", caller="orders", requires=()):
    entry = {"name": workflow, "operations": operations.split(), "requires": _events(requires)}
    return {"callers": [{"appID": caller}], "workflows": [entry]}


def access(*rules, incomplete=False):
    return access_of([WorkflowAccessPolicy.model_validate(policy(*rules))], incomplete)


def _events(requires):
    """Each is given as "TYPE NAME APP"."""
    return [dict(zip(("eventType", "name", "appID"), e.split(), strict=True)) for e in requires]
