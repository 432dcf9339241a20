from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.app import probe
from tests.support.scale import sized
from tests.support.waiting import eventually


def test_history_starts_afresh_and_waiters_see_only_the_end(client):
    instance_id = client.start("count_down", 3)
    assert client.output(instance_id) == "lift-off"
    assert probe.inputs(instance_id) == [3, 2, 1]
    assert client.kinds(instance_id) == [
        "workflowStarted",
        "executionStarted",
        "executionCompleted",
    ]
    assert client.get_workflow_state(instance_id).serialized_input == "0"


def test_a_tight_loop_of_executions_is_no_failure(client):
    assert client.run("spin", 45) == "still"


@pytest.mark.parametrize(("keep", "first_seen"), [(True, "old"), (False, "new")])
def test_unread_events_are_carried_over_only_on_request(client, hub, keep, first_seen):
    instance_id = client.start("restart_once", {"keep": keep})
    first_execution = hub.state(instance_id).executionId
    client.raise_workflow_event(instance_id, "item", data="old")
    client.raise_workflow_event(instance_id, "go")
    eventually(lambda: hub.state(instance_id).executionId != first_execution)
    client.raise_workflow_event(instance_id, "item", data="new")
    assert client.output(instance_id) == first_seen


def test_an_event_burst_is_handled_exactly_once_and_in_each_senders_order(sync_client):
    # Every execution is sent all the unread events, so the cost grows with the square of this.
    senders, each = 10, sized(usual=6, full=20)
    instance_id = sync_client.start("one_event_each", [senders * each, []])

    def send(sender):
        for number in range(each):
            sync_client.raise_workflow_event(instance_id, "item", data=[sender, number])

    with ThreadPoolExecutor(senders) as threads:
        list(threads.map(send, range(senders)))
    seen = sync_client.output(instance_id)
    for sender in range(senders):
        assert [number for who, number in seen if who == sender] == list(range(each))
