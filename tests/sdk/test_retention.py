from datetime import UTC, datetime, timedelta

import pytest

from tests.support.hub import new_id
from tests.support.sdk import Client
from tests.support.waiting import eventually

KEPT_FOR = timedelta(seconds=1)
POLICY = {"anyTerminal": "1s", "failed": "1h", "terminated": "0s"}


@pytest.fixture
def deployment(shared):
    return shared("retention", workflow={"stateRetentionPolicy": POLICY})


def test_each_ending_is_kept_for_its_own_time(client):
    failed, terminated, running = (client.start(name, "x") for name in ("fail", "wait", "wait"))
    client.terminate_workflow(terminated)
    client.reaches(terminated, None)

    before_its_end = datetime.now(UTC)
    completed = client.start("echo")
    client.reaches(completed, None)
    assert datetime.now(UTC) - before_its_end >= KEPT_FOR
    assert (client.status(failed), client.status(running)) == ("FAILED", "RUNNING")
    assert completed not in client.iter_workflow_instance_ids()


def test_a_child_that_is_purged_at_once_still_tells_its_parent(client):
    child = new_id()
    parent = client.start("retry_child", {"workflow": "wait", "instance_id": child})
    for attempt in range(1, 4):
        eventually(
            lambda n=attempt: client.kinds(parent).count("childWorkflowInstanceCreated") == n
        )
        client.reaches(child, "RUNNING")
        client.terminate_workflow(child)
    assert client.finished(parent).runtime_status.name == "FAILED"


@pytest.mark.sampled
def test_an_id_reused_inside_the_window_gets_a_full_window_of_its_own(client):
    instance_id = client.start("echo")
    client.start("wait", instance_id=instance_id)
    client.reaches(client.start("echo"), None)  # So the first run's window has passed as well.
    assert client.status(instance_id) == "RUNNING"

    before_its_end = datetime.now(UTC)
    client.raise_workflow_event(instance_id, "go")
    client.reaches(instance_id, None)
    assert datetime.now(UTC) - before_its_end >= KEPT_FOR


@pytest.mark.sampled
def test_retention_survives_a_restart(deploy):
    deployment = deploy(workflow={"stateRetentionPolicy": {"anyTerminal": "1s"}})
    with Client(deployment.address) as client:
        instance_id = client.start("wait")
        client.terminate_workflow(instance_id)
    deployment.restart()
    with Client(deployment.address) as client:
        client.reaches(instance_id, None)
