"""Operations on a tree reach every generation, and leave nobody waiting."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.hub import new_id, pb, refused
from tests.support.scale import sized
from tests.support.waiting import eventually


def test_terminate_and_purge_reach_the_children_of_earlier_generations(sync_client):
    client = sync_client
    root = client.start("leave_children", [1, 1])
    tree = [root, f"{root}-2-0", f"{root}-1-0"]
    client.reaches(tree[-1], "RUNNING")
    client.terminate_workflow(root)
    for instance_id in tree:
        client.reaches(instance_id, "TERMINATED")
    client.purge_workflow(root)
    assert [client.status(instance_id) for instance_id in tree] == [None] * 3


def test_a_forced_purge_finishes_after_its_call_is_cancelled(hub):
    children = sized(usual=20, full=1500)
    root = hub.start("leave_children", [children])

    def tree():
        return [instance_id for instance_id in hub.ids() if instance_id.startswith(root)]

    eventually(lambda: len(tree()) == children + 1)
    request = pb.PurgeInstancesRequest(instanceId=root, recursive=True, force=True)
    call = hub.stub.PurgeInstances.future(request)
    hub.reaches(root, None)
    call.cancel()
    eventually(lambda: not tree())


def test_a_wait_returns_none_once_its_workflow_is_purged(sync_client, hub):
    instance_id = new_id()
    with ThreadPoolExecutor() as threads:
        waiting = threads.submit(sync_client.finished, instance_id)

        def ends_it():  # A wait that has yet to arrive sees an unknown id, and goes on.
            hub.start("wait", instance_id=instance_id)
            hub.purge(instance_id, force=True)
            return waiting.done()

        eventually(ends_it)
        assert waiting.result() is None


def test_a_parents_error_names_its_terminated_child_and_the_reason(sync_client):
    client, child = sync_client, new_id()
    parent = client.start("parent", {"workflow": "wait", "instance_id": child})
    client.reaches(child, "RUNNING")
    client.terminate_workflow(child, output="fraud")
    assert f"""'{child}' was terminated: "fraud\"""" in client.output(parent)["message"]


@pytest.mark.parametrize("app_id", ["app/slash", "a b", "a:b", "a*"])
def test_a_start_in_an_app_that_cannot_exist_is_an_invalid_argument(hub, app_id):
    with refused("INVALID_ARGUMENT", "No app can have the ID"):
        hub.start("echo", router=pb.TaskRouter(targetAppID=app_id))
