"""Each test fills a limit, shows that nothing more gets in, and then lets everything finish."""

import pytest

from tests.support.app import probe
from tests.support.deployment import ONE_SIDECAR
from tests.support.hub import new_id, payload, pb
from tests.support.waiting import TIMEOUT_SECONDS

LIMIT = 3
PER_SIDECAR = {"maxConcurrentActivityInvocations": 2, "maxConcurrentWorkflowInvocations": 2}
APP_WIDE = {
    "globalMaxConcurrentActivityInvocations": 2 * LIMIT,
    "globalMaxConcurrentWorkflowInvocations": 2 * LIMIT,
    "activityConcurrencyLimits": [{"name": "scarce", "maxConcurrent": LIMIT}],
    "workflowConcurrencyLimits": [{"name": "scarce_turn", "maxConcurrent": LIMIT}],
}


def fill_with_activities(client, gate, name, limit):
    instance_id = client.start("call_all", [[name, gate]] * (limit + 5))
    probe.holds(gate, limit)
    client.run("sleep", 0.05)  # Turns go on, and give a surplus activity the time to show up.
    return instance_id


def fill_with_turns(hub, gate, name, limit):
    """A start returns only after its first turn, so these calls are left open."""
    ids = [new_id() for _ in range(6 * limit)]
    requests = [pb.CreateInstanceRequest(instanceId=i, name=name, input=payload(gate)) for i in ids]
    starts = [
        hub.stub.StartInstance.future(request, timeout=TIMEOUT_SECONDS) for request in requests
    ]
    for instance_id in ids:
        hub.reaches(instance_id, "PENDING")
    probe.holds(gate, limit)
    return starts


def drain_turns(hub, gate, starts):
    probe.open(gate)
    for start in starts:
        hub.output(start.result().instanceId)


class TestPerSidecar:
    @pytest.fixture
    def deployment(self, shared):
        return shared("sidecar-limits", workflow=PER_SIDECAR)

    def test_activities(self, deployment, client, gate):
        limit = 2 * len(deployment.sidecars)
        instance_id = fill_with_activities(client, gate, "held", limit)
        probe.open(gate)
        assert client.output(instance_id) == [gate] * (limit + 5)
        assert probe.most_inside[gate] == limit

    def test_turns(self, deployment, hub, gate):
        limit = 2 * len(deployment.sidecars)
        drain_turns(hub, gate, fill_with_turns(hub, gate, "hog_turn", limit))
        assert probe.most_inside[gate] == limit

    def test_a_waiting_instance_holds_no_slot(self, deployment, client):
        waiting = [client.start("wait") for _ in range(3 * len(deployment.sidecars))]
        assert client.run("chain", 0) == 5
        assert {client.status(instance_id) for instance_id in waiting} == {"RUNNING"}

    def test_they_leave_the_fast_path_as_it_is(self, deployment, sync_client):
        sync_client.run("chain", 0)
        folded = deployment.metric("completions_fold_count", status="folded")
        assert bool(folded) == deployment.fast_path


# tests/cluster has these across replicas, where the effective limit differs.
@pytest.mark.parametrize("layout", ONE_SIDECAR, indirect=True)
class TestAppWide:
    @pytest.fixture
    def deployment(self, shared):
        return shared("app-limits", workflow=APP_WIDE)

    def test_all_activities(self, client, gate):
        instance_id = fill_with_activities(client, gate, "held", 2 * LIMIT)
        probe.open(gate)
        client.output(instance_id)
        assert probe.most_inside[gate] == 2 * LIMIT

    def test_one_activity_name_does_not_hold_up_the_others(self, client, gate):
        instance_id = fill_with_activities(client, gate, "scarce", LIMIT)
        assert client.run("chain", 0) == 5
        probe.open(gate)
        client.output(instance_id)
        assert probe.most_inside[gate] == LIMIT

    def test_all_turns(self, hub, gate):
        drain_turns(hub, gate, fill_with_turns(hub, gate, "hog_turn", 2 * LIMIT))
        assert probe.most_inside[gate] == 2 * LIMIT

    def test_one_workflow_name_does_not_hold_up_the_others(self, hub, gate):
        starts = fill_with_turns(hub, gate, "scarce_turn", LIMIT)
        assert hub.output(hub.start("chain", 0)) == 5
        drain_turns(hub, gate, starts)
        assert probe.most_inside[gate] == LIMIT

    def test_terminated_workflows_give_their_slots_back(self, sync_client, gate):
        doomed = fill_with_activities(sync_client, gate, "scarce", LIMIT)
        sync_client.terminate_workflow(doomed)
        probe.open(gate)
        with probe.closed(second_gate := new_id("gate")):
            instance_id = fill_with_activities(sync_client, second_gate, "scarce", LIMIT)
        sync_client.output(instance_id)
        assert probe.most_inside[second_gate] == LIMIT
        assert len(probe.inputs(doomed)) == LIMIT

    def test_they_switch_the_fast_path_off_and_say_so(self, deployment, sync_client):
        sync_client.run("chain", 0)
        assert not deployment.metric("completions_fold_count", status="folded")
        said = "disabling the fast path so the limits are enforced" in deployment.logs
        assert said == deployment.fast_path
