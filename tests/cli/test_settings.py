"""From a Configuration and the environment to the runtime's settings."""

from types import SimpleNamespace

import pytest

from perdure.manifests import Configuration
from perdure_sidecar.core.policy import ActivityPolicy, Policy
from perdure_sidecar.core.records import Status
from perdure_sidecar.options import BadOption, api_token, settings_for, with_workflow_settings
from perdure_sidecar.runtime.settings import Limit, Periods

OPTIONS = SimpleNamespace(
    app_id="orders",
    namespace="shop",
    max_body_size=1000,
    cache_size=1 << 20,
    cluster=None,
    memory_limit=0,
)
DISABLED = (
    "WorkflowsFastPath is enabled but scheduler-enforced workflow concurrency limits are "
    "configured; disabling the fast path so the limits are enforced"
)
FAST, WITH_LIMITS = "WorkflowsFastPath", "WorkflowsFastPathWithLimits"
NAMED = [{"name": "charge", "maxConcurrent": 2}]


def settings(*gates, environ=None, **spec):
    spec["features"] = [{"name": gate, "enabled": True} for gate in gates]
    return settings_for(OPTIONS, Configuration.model_validate({"spec": spec}), environ or {})


@pytest.mark.parametrize(
    "workflow",
    [
        {"globalMaxConcurrentWorkflowInvocations": 1},
        {"globalMaxConcurrentActivityInvocations": 1},
        {"workflowConcurrencyLimits": NAMED},
        {"activityConcurrencyLimits": NAMED},
    ],
)
def test_limits_across_replicas_switch_the_fast_path_off(workflow, caplog):
    assert not settings(workflow=workflow).fast_path
    assert settings(FAST, WITH_LIMITS, workflow=workflow).fast_path
    assert settings(FAST, workflow={"maxConcurrentActivityInvocations": 1}).fast_path
    assert caplog.messages == []
    assert not settings(FAST, workflow=workflow).fast_path
    assert caplog.messages == [DISABLED]


@pytest.mark.parametrize(
    ("own", "overall", "expected"),
    [(5, 3, (5, 3)), (0, 5, (None, 5)), (3, -1, (3, None)), (0, 0, (None, None))],
)
def test_a_sidecars_limits_and_its_apps_are_kept_apart(own, overall, expected):
    for kind, other in (("Workflow", "activity"), ("Activity", "workflow")):
        found = settings(
            workflow={
                f"maxConcurrent{kind}Invocations": own,
                f"globalMaxConcurrent{kind}Invocations": overall,
                f"{kind.lower()}ConcurrencyLimits": NAMED,
            }
        )
        assert getattr(found, f"{kind.lower()}_limit") == Limit(expected[0])
        assert getattr(found, f"global_{kind.lower()}_limit") == Limit(expected[1], {"charge": 2})
        assert getattr(found, f"global_{other}_limit") == Limit()
        assert getattr(found, f"{other}_limit") == Limit()


def test_retention_and_buckets():
    found = settings(
        workflow={"stateRetentionPolicy": {"anyTerminal": "1h", "completed": "0s"}},
        metrics={
            "latencyDistributionBuckets": [1, 2],
            "workflow": {"latencyDistributionBuckets": [3], "latencyDistributionUnits": "1s"},
        },
    )
    retention = {Status.COMPLETED: 0, Status.FAILED: 3600, Status.TERMINATED: 3600}
    assert found.policy == Policy("orders", "shop", 1000, retention)
    assert (list(found.latency_buckets), list(found.execution_buckets)) == ([1, 2], [3000])


def test_policies_are_taken_and_an_edit_replaces_them():
    policies = [
        {"name": "charge*", "timeout": "1.5s"},
        {"name": "*", "timeout": "5m", "maxDeliveries": "3", "onMissing": "Stall"},
    ]
    found = settings(
        workflow={"onReplayError": "fail", "activityPolicies": policies, "activitiesPerWorker": 7}
    )
    assert (found.policy.on_replay_error, found.policy.activities_per_worker) == ("fail", 7)
    assert found.policy.for_activity("charge_card") == ActivityPolicy(
        "charge_card", 1.5, 3, "stall"
    )
    assert found.policy.for_activity("Charge").timeout == 300
    assert with_workflow_settings(found, Configuration()).policy == Policy("orders", "shop", 1000)


def test_a_workflow_takes_each_field_from_its_first_match_and_shares_that_entrys_limits():
    policies = [
        {"name": "pay*", "maxRunning": "2", "idReuse": "Reject", "retention": {"failed": "1h"}},
        {"name": "*", "maxRunning": 9, "rateLimit": {"count": 5, "per": "1m"}, "timeout": "2s"},
        {"name": "p*", "priority": 1, "retention": {"anyTerminal": "0s"}},
    ]
    flow = {"workflowPolicies": policies, "stateRetentionPolicy": {"stalled": "5s"}}
    policy = settings(workflow=flow).policy
    assert policy.for_workflow("payout")[1:6] == (1, ("*", 5, 60), ("pay*", 2), "reject", 2)
    assert policy.for_workflow("order").max_running == ("*", 9)
    statuses = (Status.FAILED, Status.COMPLETED, Status.STALLED)
    assert [policy.retention_of("payout", status) for status in statuses] == [3600, 0, 5]
    assert [policy.retention_of("order", status) for status in statuses] == [None, None, 5]


@pytest.mark.parametrize("name", Periods.names())
def test_a_period_from_the_environment(name):
    variable = f"DAPR_WORKFLOW_{name.upper()}"
    assert settings(environ={variable: "250ms"}).periods == Periods(**{name: 0.25})
    for text in ("soon", "0s", "-1s"):
        with pytest.raises(BadOption, match=variable):
            settings(environ={variable: text})


@pytest.mark.parametrize("token", ["hunter2\n", " hunter2", "hunter2é", " "])
def test_a_token_that_no_header_can_carry(token):
    with pytest.raises(BadOption, match="DAPR_API_TOKEN") as caught:
        api_token({"DAPR_API_TOKEN": token})
    assert "hunter2" not in str(caught.value)
