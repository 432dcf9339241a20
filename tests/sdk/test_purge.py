from datetime import UTC, datetime

import pytest

from tests.support.app import probe
from tests.support.hub import new_id, pb, refused, status_code


def run_tree(client):
    leaf = {"workflow": "echo", "input": 1}
    root = client.start("parent", {"workflow": "parent", "input": leaf})
    assert client.output(root) == 1
    return root, f"{root}:0001", f"{root}:0001:0001"


def test_purge_removes_state_history_and_listing(client):
    instance_id = client.start("chain", 0)
    client.output(instance_id)
    client.purge_workflow(instance_id)
    assert client.get_workflow_state(instance_id) is None
    assert instance_id not in client.iter_workflow_instance_ids()
    with refused("NOT_FOUND", "not found"):
        client.get_workflow_history(instance_id)
    with refused("UNKNOWN", "no such instance exists"):
        client.purge_workflow(instance_id)


def test_a_running_instance_is_not_purged(client):
    instance_id = client.start("wait")
    with refused("UNKNOWN", "orchestration has not yet completed"):
        client.purge_workflow(instance_id)
    assert client.status(instance_id) == "RUNNING"


def test_a_recursive_purge_takes_the_tree(client):
    tree = run_tree(client)
    client.purge_workflow(tree[0])
    assert [client.status(instance_id) for instance_id in tree] == [None, None, None]


def test_a_purge_without_recursion_spares_children(client):
    tree = run_tree(client)
    client.purge_workflow(tree[0], recursive=False)
    assert [client.status(instance_id) for instance_id in tree] == [None, "COMPLETED", "COMPLETED"]


def test_a_recursive_purge_counts_what_it_deleted_and_skips_what_is_gone(sync_client, hub):
    root, _, grandchild = run_tree(sync_client)
    assert hub.purge(grandchild) == 1
    assert hub.purge(root, recursive=True) == 2


def test_a_recursive_purge_that_meets_a_live_descendant_deletes_nothing(client):
    first, live, last = new_id(), new_id(), new_id()
    names = {first: "echo", live: "wait", last: "echo"}
    root = client.start("parent_of_many", [{"workflow": names[i], "instance_id": i} for i in names])
    client.output(first), client.output(last), client.reaches(live, "RUNNING")
    client.terminate_workflow(root, recursive=False)
    with refused("UNKNOWN", "orchestration has not yet completed"):
        client.purge_workflow(root)
    statuses = [client.status(instance_id) for instance_id in (root, first, live, last)]
    assert statuses == ["TERMINATED", "COMPLETED", "RUNNING", "COMPLETED"]


def test_recursion_spares_a_stranger_that_holds_a_childs_id(client):
    stranger = client.start("wait")
    root = client.start("parent", {"workflow": "echo", "instance_id": stranger})
    client.output(root)
    client.purge_workflow(root)
    assert (client.status(root), client.status(stranger)) == (None, "RUNNING")


def test_a_forced_purge_is_not_undone_by_a_late_result(hub, gate):
    instance_id = hub.start("call", ["held", gate])
    probe.holds(gate)
    assert hub.purge(instance_id, force=True) == 1
    probe.open(gate)
    hub.output(hub.start("chain", 0))
    assert hub.state(instance_id) is None
    assert instance_id not in hub.ids()


def test_a_force_purged_child_fails_its_parents_task(hub):
    child = new_id()
    parent = hub.start("parent", {"workflow": "wait", "instance_id": child})
    hub.reaches(child, "RUNNING")
    hub.purge(child, force=True)
    assert "purged" in hub.output(parent)["message"]
    assert hub.state(child) is None


def test_purge_by_filter_takes_finished_instances_by_time_and_status(hub):
    def run(name):
        instance_id = hub.start(name, "x")
        if name != "wait":
            hub.finished(instance_id)
        return instance_id

    def purge(*statuses):
        wanted = pb.PurgeInstanceFilter(
            createdTimeFrom=since, createdTimeTo=until, runtimeStatus=map(status_code, statuses)
        )
        return hub.purge(purgeInstanceFilter=wanted)

    earlier, since = run("echo"), datetime.now(UTC)
    completed, failed, running = run("echo"), run("fail"), run("wait")
    until, later = datetime.now(UTC), run("echo")

    assert purge("FAILED") == 1
    assert (hub.status(failed), hub.status(completed)) == (None, "COMPLETED")
    assert purge() == 1
    statuses = [hub.status(instance_id) for instance_id in (earlier, completed, running, later)]
    assert statuses == ["COMPLETED", None, "RUNNING", "COMPLETED"]


@pytest.mark.sampled
def test_a_fan_out_of_a_thousand_is_right_and_purges_clean(sync_client, hub):
    instance_id = sync_client.start("call_all", [["add_one", n] for n in range(1000)])
    assert sync_client.kinds(instance_id).count("taskScheduled") == 1000
    assert sync_client.output(instance_id) == list(range(1, 1001))
    assert sorted(probe.inputs(instance_id)) == list(range(1000))
    sync_client.purge_workflow(instance_id)
    assert instance_id not in hub.ids()
    assert sync_client.run("echo", 1, instance_id=instance_id) == 1
    assert len(hub.history(instance_id)) == 3
