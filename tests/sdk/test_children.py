from tests.support.app import probe
from tests.support.hub import new_id


def test_a_parent_gets_its_childs_result(client, hub, deployment):
    parent = client.start("parent", {"workflow": "chain", "input": 1})
    assert client.output(parent) == 6
    child = hub.state(f"{parent}:0001")
    assert (child.name, child.output.value) == ("chain", "6")
    assert (child.parentInstanceId.value, child.parentAppId.value) == (parent, deployment.app_id)


def test_children_fan_out_and_nest(client):
    nested = {"workflow": "parent", "input": {"workflow": "echo", "input": "deep"}}
    children = [{"workflow": "echo", "input": number} for number in range(5)]
    assert client.run("parent_of_many", [*children, nested]) == [0, 1, 2, 3, 4, "deep"]


def test_a_parent_gets_its_childs_failure(client):
    outcome = client.run("parent", {"workflow": "fail", "input": "declined"})
    assert outcome == {"failed": "ValueError", "message": "declined"}


def test_a_terminated_child_fails_its_parents_task(client):
    child = new_id()
    parent = client.start("parent", {"workflow": "wait", "instance_id": child})
    client.reaches(child, "RUNNING")
    client.terminate_workflow(child)
    assert "failed" in client.output(parent)


def test_a_child_is_retried_under_the_same_id(client):
    child = new_id()
    plan = {"workflow": "call", "input": ["flaky", 2], "instance_id": child}
    assert client.run("retry_child", plan) == 3
    assert probe.inputs(child) == [2, 2, 2]


def test_a_child_id_held_by_a_stranger_fails_the_task_and_spares_the_stranger(client):
    stranger = client.start("wait")
    outcome = client.run("parent", {"workflow": "echo", "instance_id": stranger})
    assert outcome["failed"] == "WorkflowInstanceAlreadyExists"
    client.raise_workflow_event(stranger, "go", data="mine")
    assert client.output(stranger) == "mine"


def test_a_child_outlives_a_parent_that_ends_normally(client):
    child = new_id()
    parent = client.start("abandon_child", {"workflow": "wait", "instance_id": child})
    client.raise_workflow_event(parent, "go")
    client.output(parent)
    before = client.kinds(parent)
    client.reaches(child, "RUNNING")
    client.raise_workflow_event(child, "go", data="alone")
    assert client.output(child) == "alone"
    assert client.kinds(parent) == before


def test_the_parent_hears_only_of_a_childs_last_execution(client):
    assert client.run("parent", {"workflow": "count_down", "input": 2}) == "lift-off"


def test_default_child_ids_are_reused_after_continue_as_new(client):
    assert client.run("child_each_round", []) == [1, 2, 3]
