"""A release that lacks code, or has the wrong code, stalls workflows and ends none."""

import pytest

from tests.support.deployment import Deployment
from tests.support.hub import Hub, kinds, only, pb
from tests.support.operating import Commands
from tests.support.sdk import fresh, workers
from tests.support.sidecar import Sidecar
from tests.support.waiting import eventually


@pytest.fixture
def deployment(bare):
    return bare


def release(deployment, ran, name="order", steps=("charge",), patches=()):
    """Workers whose one workflow takes these steps, waits, and ships."""

    def workflow(ctx, _):
        for patch in patches:
            ctx.is_patched(patch)
        for step in steps:
            yield ctx.call_activity(step)
        answer = yield ctx.wait_for_external_event("go")
        yield ctx.call_activity("ship")
        return answer

    def register(runtime):
        runtime.register_workflow(fresh(workflow), name=name)
        for step in (*steps, "ship"):
            runtime.register_activity(lambda ctx, _, step=step: ran.append(step), name=step)

    return workers(deployment, register)


def waiting_order(deployment, hub, ran, **code):
    with release(deployment, ran, **code):
        instance_id = hub.start("order")
        hub.records(instance_id, "taskCompleted")
    return instance_id


@pytest.mark.sampled
def test_work_goes_to_the_worker_that_has_its_code(deployment, hub):
    ran, one_replica = [], Deployment(deployment.sidecars[-1:])
    with release(deployment, ran), release(one_replica, ran, "added", steps=["greet"]):
        ids = [hub.start("added") for _ in range(20)]
        for instance_id in ids:
            hub.raise_event(instance_id, "go", "hello")

        assert [hub.output(instance_id) for instance_id in ids] == ["hello"] * 20
        assert sorted(ran) == ["greet"] * 20 + ["ship"] * 20
        unknown = hub.start("misspelt")
        assert "misspelt" in hub.reaches(unknown, "FAILED").failureDetails.errorMessage


@pytest.mark.parametrize(
    ("bad", "reason"),
    [({"steps": ["screen", "charge"]}, "REPLAY_DIVERGED"), ({"name": "b"}, "CODE_NOT_AVAILABLE")],
    ids=["adds-a-step", "lacks-the-workflow"],
)
def test_a_rollback_undoes_a_bad_release(deployment, hub, bad, reason):
    ran, cli = [], Commands(deployment.sidecars[-1])
    instance_id = waiting_order(deployment, hub, ran)
    before = kinds(hub.history(instance_id))

    with release(deployment, ran, **bad):
        hub.raise_event(instance_id, "go", "paid")
        hub.reaches(instance_id, "STALLED")
        [row] = cli.json("list", "--filter-stall-reason", reason)
        assert row["instanceID"] == instance_id
        assert "roll back" in row["stallRemedy"]
        assert kinds(hub.history(instance_id)) == [*before, "executionStalled"]

    with release(deployment, ran):
        assert hub.output(instance_id) == "paid"
    assert ran == ["charge", "ship"]


def test_a_stall_describes_its_present_cause(deployment, hub):
    instance_id = waiting_order(deployment, hub, [], patches=["a", "b"])

    def cause():
        return hub.state(instance_id).failureDetails.errorMessage

    with release(deployment, [], patches=["b", "a"]):
        hub.raise_event(instance_id, "go")
        eventually(lambda: "checked ['b', 'a']" in cause())
    with release(deployment, [], patches=["a"]):
        eventually(lambda: "checked ['a']" in cause())

    [wait, *_] = Commands(deployment.sidecars[0]).json("explain", instance_id)["waits"]
    assert "checked ['a']" in wait["detail"]
    stalls = only(hub.history(instance_id), "executionStalled")
    assert {stall.reason for stall in stalls} == {pb.PATCH_MISMATCH}


def test_an_edit_of_the_file_makes_a_replay_error_fail_the_workflow(tmp_path):
    with Sidecar(tmp_path, fast_path=True) as sidecar, Hub(sidecar.grpc_address) as hub:
        deployment = Deployment([sidecar])
        instance_id = waiting_order(deployment, hub, [])
        with release(deployment, [], steps=["screen", "charge"]):
            hub.raise_event(instance_id, "go")
            hub.reaches(instance_id, "STALLED")

            sidecar.reconfigure(workflow={"onReplayError": "fail"})
            eventually(lambda: "applied the changed Configuration" in sidecar.logs)
            Commands(sidecar)("retry", instance_id)

            assert "mismatch" in hub.reaches(instance_id, "FAILED").failureDetails.errorMessage
