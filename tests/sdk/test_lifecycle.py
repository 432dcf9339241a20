"""Suspend, resume, terminate, and the reuse of ids."""

from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import grpc
import pytest
from google.protobuf.wrappers_pb2 import StringValue

from tests.support.app import probe
from tests.support.hub import new_id, only, pb, refused
from tests.support.waiting import TIMEOUT_SECONDS


def start_tree(client):
    """A root, its child and its grandchild, which waits for an event."""
    child, grandchild = new_id(), new_id()
    leaf = {"workflow": "wait", "instance_id": grandchild}
    root = client.start("parent", {"workflow": "parent", "input": leaf, "instance_id": child})
    client.reaches(grandchild, "RUNNING")
    return root, child, grandchild


def test_a_suspended_workflow_takes_nothing_in_and_loses_nothing(client, gate):
    instance_id = client.start("three_sources", gate)
    client.pause_workflow(instance_id)
    assert client.status(instance_id) == "SUSPENDED"
    held_at = client.kinds(instance_id)
    probe.open(gate)
    client.raise_workflow_event(instance_id, "go")
    client.run("sleep", 0.3)  # By now the suspended workflow's own timer is due too.
    assert client.kinds(instance_id) == held_at
    assert 1 not in probe.inputs(instance_id)

    client.resume_workflow(instance_id)
    assert client.output(instance_id) == 2
    assert probe.inputs(instance_id) == [gate, 1]


def test_reasons_for_suspending_and_resuming_are_recorded(hub):
    instance_id = hub.start("wait")
    hub.suspend(instance_id, reason=StringValue(value="audit"))
    hub.resume(instance_id, reason=StringValue(value="cleared"))
    assert hub.status(instance_id) == "RUNNING"
    history = hub.history(instance_id)
    assert [event.input.value for event in only(history, "executionSuspended")] == ["audit"]
    assert [event.input.value for event in only(history, "executionResumed")] == ["cleared"]


def test_suspension_does_not_end_a_wait_for_completion(client):
    instance_id = client.start("wait")
    client.pause_workflow(instance_id)
    with pytest.raises(TimeoutError):
        client.wait_for_workflow_completion(instance_id, timeout_in_seconds=0.1)


def test_terminate_sets_the_output_and_drops_a_late_result(client, gate):
    instance_id = client.start("call_each", [["held", gate], ["add_one", 1]])
    probe.holds(gate)
    client.terminate_workflow(instance_id, output="cancelled")
    state = client.get_workflow_state(instance_id)
    assert (state.runtime_status.name, state.serialized_output) == ("TERMINATED", '"cancelled"')
    ended_at = client.kinds(instance_id)
    probe.open(gate)
    client.run("chain", 0)
    assert client.kinds(instance_id) == ended_at
    assert probe.inputs(instance_id) == [gate]


def test_suspended_and_scheduled_instances_can_be_terminated(client):
    suspended = client.start("wait")
    client.pause_workflow(suspended)
    scheduled = client.start("wait", start_at=datetime.now(UTC) + timedelta(days=1))
    for instance_id in (suspended, scheduled):
        client.terminate_workflow(instance_id)
        assert client.status(instance_id) == "TERMINATED"


def test_terminate_reaches_every_descendant(client):
    tree = start_tree(client)
    client.terminate_workflow(tree[0], output="stop")
    for instance_id in tree:
        state = client.finished(instance_id)
        assert (state.runtime_status.name, state.serialized_output) == ("TERMINATED", '"stop"')


def test_terminate_without_recursion_spares_descendants(client):
    root, child, grandchild = start_tree(client)
    client.terminate_workflow(root, recursive=False)
    client.raise_workflow_event(grandchild, "go", data="spared")
    assert client.output(child) == "spared"
    assert client.status(root) == "TERMINATED"


def test_terminating_a_busy_tree_leaves_no_child_running(sync_client, gate):
    ids = [new_id() for _ in range(50)]
    finishing = [{"workflow": "call", "input": ["held", gate], "instance_id": i} for i in ids[:25]]
    waiting = [{"workflow": "wait", "instance_id": i} for i in ids[25:]]
    root = sync_client.start("parent_of_many", finishing + waiting)
    probe.holds(gate, 5)
    probe.open(gate)
    sync_client.terminate_workflow(root)
    assert sync_client.status(root) == "TERMINATED"
    endings = [sync_client.finished(i).runtime_status.name for i in ids]
    assert set(endings[:25]) <= {"COMPLETED", "TERMINATED"}
    assert set(endings[25:]) == {"TERMINATED"}


@pytest.mark.parametrize("call", ["terminate_workflow", "pause_workflow", "resume_workflow"])
def test_commands_succeed_on_a_finished_instance_and_fail_on_an_unknown_one(client, call):
    instance_id = client.start("echo", 1)
    client.output(instance_id)
    getattr(client, call)(instance_id)
    assert client.output(instance_id) == 1
    with refused("UNKNOWN", "no such instance exists"):
        getattr(client, call)(new_id())


def test_an_unknown_instance_has_no_state(client):
    assert client.get_workflow_state(new_id()) is None


def test_a_wait_on_an_unknown_id_lasts_until_it_has_run(hub):
    instance_id = new_id()
    request = pb.GetInstanceRequest(instanceId=instance_id, getInputsAndOutputs=True)
    wait = hub.stub.WaitForInstanceCompletion.future(request, timeout=TIMEOUT_SECONDS)
    assert hub.output(hub.start("chain", 0)) == 5
    assert not wait.done()
    hub.start("echo", 3, instance_id)
    assert wait.result().workflowState.output.value == "3"


def test_a_live_id_is_refused(client):
    instance_id = client.start("wait")
    with refused("ALREADY_EXISTS", f"an active workflow with ID '{instance_id}' already exists"):
        client.start("echo", instance_id=instance_id)
    assert client.get_workflow_state(instance_id).name == "wait"


def test_of_racing_starts_exactly_one_wins(sync_client):
    instance_id = new_id()

    def try_start(number):
        try:
            sync_client.start("wait", number, instance_id=instance_id)
        except grpc.RpcError as error:
            return error.code().name
        return "OK"

    with ThreadPoolExecutor(8) as threads:
        outcomes = list(threads.map(try_start, range(8)))
    assert sorted(outcomes) == ["ALREADY_EXISTS"] * 7 + ["OK"]
    stored = sync_client.get_workflow_state(instance_id).serialized_input
    assert stored == str(outcomes.index("OK"))


def test_a_finished_id_is_reused_with_nothing_left_of_its_past(client):
    instance_id = client.start("report_progress", "old")
    client.terminate_workflow(instance_id, output="old")
    client.start("wait", instance_id=instance_id)
    state = client.get_workflow_state(instance_id)
    assert (state.name, state.runtime_status.name) == ("wait", "RUNNING")
    payloads = state.serialized_input, state.serialized_output, state.serialized_custom_status
    assert payloads == (None, None, None)
    assert client.kinds(instance_id) == ["workflowStarted", "executionStarted", "timerCreated"]


def test_a_unique_id_is_refused_even_when_finished(hub):
    instance_id = hub.start("echo", 1, enforceUniqueInstanceId=True)
    hub.output(instance_id)
    with refused("ALREADY_EXISTS", "already exists"):
        hub.start("echo", 2, instance_id, enforceUniqueInstanceId=True)
    assert hub.output(instance_id) == 1
    hub.purge(instance_id)
    assert hub.output(hub.start("echo", 3, instance_id, enforceUniqueInstanceId=True)) == 3


def test_an_id_is_not_reused_while_a_descendant_lives(client):
    root, child, grandchild = start_tree(client)
    client.terminate_workflow(root, recursive=False)
    client.terminate_workflow(child, recursive=False)
    with refused("ALREADY_EXISTS", "cannot recreate workflow with ID"):
        client.start("echo", instance_id=root)
    client.terminate_workflow(grandchild)
    assert client.run("echo", 1, instance_id=root) == 1


@pytest.mark.parametrize("suffix", ["a/b||c:d", "%_*?[x]", "'\"; --", "注文 😀"])
def test_an_id_is_only_text(client, suffix):
    instance_id = new_id() + suffix
    assert client.run("parent", {"workflow": "echo", "input": 1}, instance_id=instance_id) == 1
    client.purge_workflow(instance_id)
    assert client.status(instance_id) is client.status(f"{instance_id}:0001") is None
