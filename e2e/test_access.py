"""A WorkflowAccessPolicy decides the calls between two apps' pods, and its status says so."""

import json

import pytest

from e2e import manifests
from e2e.cluster import Namespace, eventually

DENIED = "WorkflowAccessPolicyDenied"


def allowing(activity):
    rule = {"callers": [{"appID": "orders"}], "activities": [{"name": activity}]}
    kind = "dapr.io/v1alpha1", "WorkflowAccessPolicy"
    return manifests.resource(*kind, "payments", scopes=["payments"], spec={"rules": [rule]})


@pytest.fixture
def guarded():
    guarded = Namespace("guarded").create()
    pods = [
        manifests.pod(app_id, "python", "access.py", "work", app_id=app_id)
        for app_id in ("orders", "payments")
    ]
    for pod in pods:
        pod["spec"]["terminationGracePeriodSeconds"] = 1
    store = manifests.state_store("guarded-database")
    guarded.apply(*store, manifests.programs(), allowing("charge"), *pods)
    guarded.wait_for_pods("", 2)
    yield guarded
    guarded.kubectl("delete", "pods", "--all", "--wait=false")


def test_one_call_is_allowed_and_another_denied_until_the_policy_changes(guarded):
    def call(activity):
        command = ("exec", "orders", "--", "python", "access.py", "call", activity)
        return json.loads(guarded.kubectl(*command))

    def enforced():
        status = guarded.get("workflowaccesspolicy/payments").get("status", {})
        conditions = {each["type"]: each["status"] for each in status.get("conditions", ())}
        assert conditions == {"Accepted": "True", "Enforced": "True"}, status
        return status

    assert (call("charge"), call("refund")) == (42, DENIED)
    assert eventually(enforced)["sidecars"]["running"] == 1

    guarded.apply(allowing("refund"))

    eventually(lambda: call("refund") == 42)
    assert call("charge") == DENIED
