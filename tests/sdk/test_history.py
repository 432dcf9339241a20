"""Reading history, listing instances, and passing history on."""

from datetime import UTC, datetime, timedelta

import pytest


def test_history_tells_the_story_in_order(client):
    instance_id = client.start("mixed_steps", 1)
    assert client.output(instance_id) == 2
    events = client.get_workflow_history(instance_id)
    assert [(e.event_type.value, e.event_id, e.name) for e in events[:-1]] == [
        ("workflowStarted", -1, None),
        ("executionStarted", -1, "mixed_steps"),
        ("taskScheduled", 1, "add_one"),
        ("workflowStarted", -1, None),
        ("taskCompleted", -1, None),
        ("timerCreated", 2, None),
        ("workflowStarted", -1, None),
        ("timerFired", -1, None),
        ("childWorkflowInstanceCreated", 3, "echo"),
        ("workflowStarted", -1, None),
        ("childWorkflowInstanceCompleted", -1, None),
    ]
    assert events[-1].event_type.value == "executionCompleted"
    now = datetime.now(UTC).replace(tzinfo=None)
    assert all(now - timedelta(hours=1) < event.timestamp <= now for event in events)


def test_history_shows_why_an_activity_failed(client):
    instance_id = client.start("compensate")
    client.output(instance_id)
    [failed] = [e for e in client.get_workflow_history(instance_id) if e.failure_details]
    assert (failed.task_scheduled_id, failed.failure_details.message) == (1, "attempt 1 failed")


def test_listing_pages_through_instances_of_every_status_once(client):
    pending = client.start("echo", start_at=datetime.now(UTC) + timedelta(days=1))
    running, failed = client.start("wait"), client.start("fail", "no")
    parent = client.start("parent", {"workflow": "echo"})
    client.output(parent)

    everything = client.list_workflow_instance_ids()
    assert everything.continuation_token is None
    assert {pending, running, failed, parent, f"{parent}:0001"} <= set(everything.instance_ids)
    assert everything.instance_ids == sorted(everything.instance_ids)  # daprd's are by creation.
    page = client.list_workflow_instance_ids(page_size=2)
    assert len(page.instance_ids) == 2
    assert page.continuation_token
    page_size = len(everything.instance_ids) // 4
    paged = list(client.iter_workflow_instance_ids(page_size=page_size))
    assert sorted(paged) == sorted(set(everything.instance_ids))


@pytest.mark.parametrize(
    ("scopes", "levels_seen"),
    [
        ([None], None),
        (["OWN_HISTORY"], [0]),
        (["LINEAGE", "LINEAGE", "LINEAGE"], [0, 1, 2]),
        (["LINEAGE", "OWN_HISTORY", "LINEAGE"], [1, 2]),
        ([None, "LINEAGE"], [1]),
        (["LINEAGE", None], None),
    ],
    ids=str,
)
def test_an_activity_sees_the_history_that_each_scope_passes_on(
    deployment, client, scopes, levels_seen
):
    root = client.start("propagate", scopes)
    expected = levels_seen and [
        [deployment.app_id, "propagate", root + ":0002" * level, [str(len(scopes) - level)]]
        for level in levels_seen
    ]
    assert client.output(root) == expected


@pytest.mark.parametrize("rounds", [0, 2])
def test_a_child_keeps_propagated_history_over_turns_and_executions(deployment, client, rounds):
    root = client.start("bequeath", rounds)
    assert client.output(root) == [[deployment.app_id, "bequeath", root, ['"will"']]]
