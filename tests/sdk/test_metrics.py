"""The published names, labels and statuses, which people's dashboards and alerts spell out."""

import pytest

from tests.support import app
from tests.support.deployment import ONE_SIDECAR
from tests.support.hub import new_id, refused
from tests.support.sdk import Client, workers
from tests.support.sidecar import METRIC_PREFIX, sum_of
from tests.support.waiting import eventually

# In a cluster, a lease that lapses on a busy machine rightly changes these exact counts.
pytestmark = pytest.mark.parametrize("layout", ONE_SIDECAR, indirect=True)

RECOVERIES = {
    "local_wake_count": [
        "janitor_recovered",
        "janitor_fold_recovered",
        "stale_turn_rejected",
        "unstartable_failed",
        "reminder_arm_detached",
        "reminder_arm_detached_failed",
        "pending_start_redriven",
    ],
    "local_activity_count": [
        "janitor_redispatched",
        "janitor_redispatch_escalated",
        "janitor_escalation_reaped",
        "claim_evicted",
    ],
}


@pytest.fixture
def deployment(shared):
    """Everything that runs here ends before its test does, so a change is that test's doing."""
    return shared("metrics")


@pytest.fixture
def rise(deployment):
    before = deployment.samples()

    def rise(name, **labels):
        return (deployment.metric(name, **labels) or 0) - (sum_of(before, name, labels) or 0)

    return rise


def recoveries(deployment):
    samples = deployment.samples()
    return {
        status: sum_of(samples, name, {"status": status})
        for name, statuses in RECOVERIES.items()
        for status in statuses
    }


def test_recovery_statuses_start_at_zero_and_healthy_work_leaves_them_there(deploy):
    deployment = deploy(env={"NAMESPACE": "shop"})
    zeros = dict.fromkeys(recoveries(deployment), 0)
    assert recoveries(deployment) == zeros

    with workers(deployment, app.register), Client(deployment.address) as client:
        work = [("chain", 0), ("retry", 1), ("mixed_steps", 1), ("count_down", 2), ("sleep", 0.7)]
        work.append(("call_all", [["add_one", 1]] * 20))
        for instance_id in [client.start(name, value) for name, value in work * 3]:
            client.output(instance_id)
    assert recoveries(deployment) == zeros
    assert not deployment.metric("completions_fold_count", status="fold_nacked")
    assert not deployment.metric("local_activity_count", status="escalated")

    ours = [sample for sample in deployment.samples() if sample[0].startswith(METRIC_PREFIX)]
    assert {(labels["app_id"], labels["namespace"]) for _, labels, _ in ours} == {
        (deployment.app_id, "shop")
    }
    assert not [name for name, _, _ in ours if name.endswith(("_total", "_created"))]


def test_a_chain_of_five_costs_at_most_seven_commits_on_the_fast_path(deployment, client, rise):
    assert client.run("chain", 0) == 5
    eventually(lambda: rise("execution_count", workflow_name="chain", status="success") == 1)
    # One for the start and one for each turn; the default path adds one for each result.
    assert 6 <= rise("state_commit_count") <= (7 if deployment.fast_path else 12)


def test_only_the_fast_path_drives_locally_and_folds(deployment, sync_client, rise):
    sync_client.run("chain", 0)
    expected = 5 if deployment.fast_path else 0
    for name, labels in [
        ("completions_fold_count", {"status": "folded"}),
        ("completions_fold_wait_latency_count", {}),
        ("local_activity_count", {"status": "success"}),
        ("local_activity_drive_latency_count", {"status": "success"}),
    ]:
        eventually(lambda n=name, ls=labels: rise(n, **ls) == expected)
    for name in ("local_wake_count", "local_wake_drive_latency_count"):
        assert (rise(name, status="success") > 0) == deployment.fast_path


def test_endings_are_counted_by_workflow_and_status(sync_client, rise):
    sync_client.run("count_down", 2)
    sync_client.finished(sync_client.start("fail", "no"))
    sync_client.terminate_workflow(sync_client.start("wait"))
    for name, status in [("count_down", "success"), ("fail", "failed"), ("wait", "terminated")]:
        for metric in ("execution_count", "execution_latency_count"):
            eventually(lambda m=metric, n=name, s=status: rise(m, workflow_name=n, status=s) == 1)
    assert rise("execution_count") == 3


def test_activities_are_counted_by_name_and_status(sync_client, rise):
    sync_client.run("retry", 2)
    for metric in ("activity_execution_count", "activity_execution_latency_count"):
        eventually(lambda m=metric: rise(m, activity_name="flaky", status="success") == 1)
        assert rise(metric, activity_name="flaky", status="failed") == 2
    for metric in ("activity_operation_count", "activity_operation_latency_count"):
        assert rise(metric, activity_name="flaky", status="success") == 3


def test_management_calls_are_counted(sync_client, rise):
    instance_id = sync_client.start("wait")
    sync_client.raise_workflow_event(instance_id, "go")
    sync_client.output(instance_id)
    sync_client.purge_workflow(instance_id)
    with refused("UNKNOWN"):
        sync_client.raise_workflow_event(new_id(), "go")
    for metric in ("operation_count", "operation_latency_count"):
        for operation in ("create_workflow", "add_event", "purge_workflow"):
            assert rise(metric, operation=operation, status="success") == 1
        assert rise(metric, operation="add_event", status="failed") == 1


def test_scheduling_and_sizes_are_measured(sync_client, rise):
    sync_client.run("send_text", 1 << 20)  # A quarter of the default limit.
    assert rise("scheduling_latency_count", workflow_name="send_text") == 1
    assert rise("payload_size_ratio_count", workflow_name="send_text") == 3
    assert 0.25 < rise("payload_size_ratio_sum", workflow_name="send_text") < 0.26
    labels = {"workflow_name": "send_text", "activity_name": "witness"}
    assert 0.25 < rise("activity_payload_size_ratio_sum", **labels) < 0.26
    assert rise("activity_payload_size_ratio_bucket", **labels, le="0.25") == 0
    assert rise("activity_payload_size_ratio_bucket", **labels, le="0.5") == 1
