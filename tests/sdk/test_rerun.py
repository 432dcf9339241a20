from tests.support.app import probe
from tests.support.hub import new_id, only, refused


def finished(client, name, value):
    instance_id = client.start(name, value)
    client.finished(instance_id)
    return instance_id


def test_a_rerun_repeats_only_the_steps_from_its_event(client, hub):
    source = finished(client, "chain", 0)
    before = hub.history(source)
    rerun = client.rerun_workflow_from_event(source, 3)
    assert client.output(rerun) == 5
    assert probe.inputs(rerun) == [2, 3, 4]
    assert hub.history(source) == before
    assert only(hub.history(rerun), "taskScheduled")[2].rerunParentInstanceInfo.instanceID == source


def test_a_rerun_takes_a_new_id_and_a_new_input(client):
    source, wanted = finished(client, "chain", 0), new_id()
    assert client.rerun_workflow_from_event(source, 5, new_instance_id=wanted, input=99) == wanted
    assert client.output(wanted) == 100


def test_a_rerun_can_clear_the_input(client):
    source = finished(client, "call", ["repeat", "something"])
    assert client.output(client.rerun_workflow_from_event(source, 1, input=None)) is None


def test_a_failed_workflow_is_repaired_by_a_rerun(client):
    source = finished(client, "call", ["flaky", 1])
    assert client.output(client.rerun_workflow_from_event(source, 1, input=0)) == 1
    assert client.status(source) == "FAILED"


def test_work_that_was_open_at_the_event_runs_again(client):
    source = finished(client, "call_all", [["add_one", 1], ["add_one", 2], ["add_one", 3]])
    rerun = client.rerun_workflow_from_event(source, 2, input=20)
    assert client.output(rerun) == [2, 21, 4]
    assert sorted(probe.inputs(rerun)) == [1, 3, 20]


def test_a_rerun_from_a_timer(client):
    rerun = client.rerun_workflow_from_event(finished(client, "mixed_steps", 1), 2)
    assert client.output(rerun) == 2
    assert probe.inputs(rerun) == []


def test_a_rerun_from_a_child_names_it_anew_and_leaves_fired_timers_alone(client):
    source, named = finished(client, "mixed_steps", 1), new_id()
    rerun = client.rerun_workflow_from_event(source, 3, input=7)
    assert client.output(rerun) == client.output(f"{rerun}:0003") == 7
    assert client.kinds(rerun) == client.kinds(source)
    rerun = client.rerun_workflow_from_event(source, 3, new_child_workflow_instance_id=named)
    assert client.output(rerun) == client.output(named) == 2


def test_a_rerun_that_makes_no_sense_is_refused(client):
    source, running = finished(client, "mixed_steps", 1), client.start("wait")
    other = finished(client, "echo", 1)
    child = f"{finished(client, 'parent', {'workflow': 'chain', 'input': 0})}:0001"
    for code, text, instance_id, event_id, options in [
        ("INVALID_ARGUMENT", "", "", 1, {}),
        ("INVALID_ARGUMENT", "", source, 1, {"new_instance_id": source}),
        ("INVALID_ARGUMENT", "is not in a terminal state", running, 1, {}),
        ("INVALID_ARGUMENT", "cannot rerun from child-workflows", child, 1, {}),
        ("INVALID_ARGUMENT", "", source, 2, {"input": 1}),
        ("INVALID_ARGUMENT", "", source, 1, {"new_child_workflow_instance_id": new_id()}),
        ("NOT_FOUND", "workflow instance does not exist", new_id(), 1, {}),
        ("NOT_FOUND", "does not have history event with ID", source, 99, {}),
        ("NOT_FOUND", "is not an event that can be rerun", source, 4, {}),
        ("ALREADY_EXISTS", "has already been created", source, 1, {"new_instance_id": other}),
    ]:
        with refused(code, text):
            client.rerun_workflow_from_event(instance_id, event_id, **options)
    assert client.output(other) == 1
