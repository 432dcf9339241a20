import re

import pytest

from tests.support import app
from tests.support.app import probe
from tests.support.hub import new_id, only, pb, refused
from tests.support.sdk import Client, workers

KIB = 1024
LIMIT = 256 * KIB
SMALL_LIMIT = ["--max-body-size", "256Ki"]


@pytest.fixture
def deployment(shared):
    return shared("small", flags=SMALL_LIMIT)


def assert_stalled_by_size(client, instance_id):
    failure = client.reaches(instance_id, "STALLED").failure_details
    assert failure.error_type == "PAYLOAD_SIZE_EXCEEDED"
    assert "--max-body-size" in failure.message
    return failure.message


def test_a_history_stalls_past_95_percent_of_the_limit_and_not_before(client, hub):
    assert client.run("gather_text", [int(LIMIT * 0.93)]) == int(LIMIT * 0.93)
    instance_id = client.start("gather_text", [int(LIMIT * 0.48)] * 2)
    message = assert_stalled_by_size(client, instance_id)
    [stalled] = only(hub.history(instance_id), "executionStalled")
    # The status has the present size, which has grown by this event if the turn was tried again.
    assert stalled.reason == pb.PAYLOAD_SIZE_EXCEEDED
    for text in (stalled.description, message):
        size, limit = map(
            int, re.match(r"Workflow payload size (\d+) .* size (\d+) ", text).groups()
        )
        assert LIMIT * 0.95 < size < limit == LIMIT
        assert "Largest contributors: activity 'text_of' output" in text
    client.terminate_workflow(instance_id)
    client.purge_workflow(instance_id)
    assert client.status(instance_id) is None


def test_an_activity_too_large_to_send_stalls_its_workflow_and_never_runs(client):
    instance_id = client.start("send_text", int(LIMIT * 0.97))
    assert "activity" in assert_stalled_by_size(client, instance_id)
    assert probe.inputs(instance_id) == [0]


def test_a_start_or_an_event_over_the_limit_is_refused(client):
    instance_id = new_id()
    with refused("RESOURCE_EXHAUSTED"):
        client.start("wait", "x" * (LIMIT + 1), instance_id=instance_id)
    client.start("wait", instance_id=instance_id)
    with refused("RESOURCE_EXHAUSTED"):
        client.raise_workflow_event(instance_id, "go", data="x" * (LIMIT + 1))
    client.raise_workflow_event(instance_id, "go", data="small")
    assert client.output(instance_id) == "small"


@pytest.mark.sampled
def test_a_restart_with_a_larger_limit_lifts_the_stall_and_repeats_nothing(deploy):
    deployment = deploy(flags=SMALL_LIMIT)
    growing, oversized = [100 * KIB] * 4, [2 * LIMIT, 1]
    with workers(deployment, app.register), Client(deployment.address) as client:
        ids = [client.start("gather_text", sizes) for sizes in (growing, oversized)]
        sender = client.start("send_text", LIMIT)
        for instance_id in (*ids, sender):
            assert_stalled_by_size(client, instance_id)

    deployment.restart(flags=["--max-body-size", "1Mi"])
    with workers(deployment, app.register), Client(deployment.address, "async") as client:
        for instance_id, sizes in zip(ids, (growing, oversized), strict=True):
            assert client.output(instance_id) == sum(sizes)
            assert probe.inputs(instance_id) == sizes
        client.output(sender)
        assert probe.inputs(sender) == [0, "x" * LIMIT]
