import pytest

from tests.support import app
from tests.support.app import probe
from tests.support.sdk import workers


@pytest.fixture
def deployment(bare):
    return bare


def test_work_is_queued_until_a_worker_connects(deployment, client):
    chain, waiting = client.start("chain", 0), client.start("collect", 2)
    client.raise_workflow_event(waiting, "item", data="a")
    client.raise_workflow_event(waiting, "item", data="b")
    assert client.status(chain) == client.status(waiting) == "PENDING"
    with workers(deployment, app.register):
        assert client.output(chain) == 5
        assert client.output(waiting) == ["a", "b"]


def test_instances_are_managed_with_no_worker(deployment, client):
    with workers(deployment, app.register):
        paused, doomed = client.start("wait"), client.start("parent", {"workflow": "wait"})
        client.reaches(f"{doomed}:0001", "RUNNING")

    never_ran = client.start("chain", 0)
    client.pause_workflow(paused)
    assert client.status(paused) == "SUSPENDED"
    client.resume_workflow(paused)
    assert client.status(paused) == "RUNNING"
    client.raise_workflow_event(paused, "go", data="kept")
    for instance_id in (doomed, never_ran):
        client.terminate_workflow(instance_id)
        assert client.status(instance_id) == "TERMINATED"
    client.reaches(f"{doomed}:0001", "TERMINATED")
    client.purge_workflow(doomed)
    assert sorted(client.iter_workflow_instance_ids()) == sorted([paused, never_ran])

    with workers(deployment, app.register):
        assert client.output(paused) == "kept"
    assert probe.inputs(never_ran) == []


def test_an_instance_suspended_before_its_first_turn_starts_when_resumed(deployment, client):
    instance_id = client.start("chain", 0)
    client.pause_workflow(instance_id)
    with workers(deployment, app.register):
        client.run("chain", 0)
        assert (client.status(instance_id), probe.inputs(instance_id)) == ("SUSPENDED", [])
        client.resume_workflow(instance_id)
        assert client.output(instance_id) == 5
