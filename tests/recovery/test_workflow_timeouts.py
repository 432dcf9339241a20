"""A workflow's `timeout`, and `retention` by name."""

import asyncio

import pytest

from perdure.instants import SECOND
from perdure.wire.state_pb2 import Header
from perdure_sidecar.core.policy import MaxRunning, WorkflowPolicy
from perdure_sidecar.core.records import Status
from tests.recovery.lab import both_paths, now, simulated
from tests.recovery.test_max_running import edit
from tests.simulation.clients import request

HOUR = 3600


def timeout(seconds, name="*", **more):
    return {"workflow_policies": (WorkflowPolicy(name, timeout=seconds, **more),)}


async def times_out(lab, instance_id, at):
    await asyncio.sleep(at - now() - 0.5)
    assert lab.status(instance_id) != Status.TERMINATED
    await lab.reaches(instance_id, Status.TERMINATED, within=1.5)


@both_paths
@simulated()
async def test_it_terminates_the_tree_and_says_why(lab, fast_path):
    await lab.deploy(policy=timeout(180, "tree"), fast_path=fast_path)
    began = now()
    await lab.begin("w", "tree", {"children": 2})
    explained = await lab.call("explain", "w")
    assert [wait.kind for wait in explained.waits] == ["child", "child", "timeout"]
    assert explained.waits[-1].until == lab.store.rows["w"].created_at + 180 * SECOND
    await times_out(lab, "w", began + 180)
    await asyncio.sleep(1)
    assert [row.status for row in lab.store.rows.values()] == [Status.TERMINATED] * 3
    failure = (await lab.call("get", "w", True)).failureDetails
    assert failure.errorType == "WorkflowTimeout"
    assert failure.errorMessage == "Workflow 'w' did not finish within its timeout of 3m."
    assert (await lab.call("explain", "w")).headline == "It was terminated by its timeout of 3m."
    assert lab.app.metric("timeout_count", workflow_name="tree") == 1


@simulated()
async def test_the_parent_is_told_why(lab):
    await lab.deploy(policy=timeout(5, "approval"))
    await lab.begin("w", "tree", {"children": 1})
    await lab.reaches("w", Status.FAILED, within=6)
    [failed] = [e for e in lab.store.last("w").history if e.HasField("childWorkflowInstanceFailed")]
    assert failed.childWorkflowInstanceFailed.failureDetails.errorType == "WorkflowTimeout"


@both_paths
@pytest.mark.parametrize("state", ["continued", "suspended", "stalled", "without a worker"])
@simulated()
async def test_nothing_stops_its_clock(lab, fast_path, state):
    [sidecar] = await lab.deploy(policy=timeout(30), fast_path=fast_path)
    if state == "without a worker":
        sidecar.worker.kill()
    began = now()
    await lab.start("w", "collector", [])
    await asyncio.sleep(10)
    if state == "continued":
        await lab.call("raise_event", "w", "item", "1")
    elif state == "suspended":
        await lab.call("suspend", "w", None)
    elif state == "stalled":
        sidecar.worker.redeploy(lacks=["collector"])
        await lab.call("raise_event", "w", "item", "1")
        await lab.stall("w")
    await times_out(lab, "w", began + 30)
    assert len(lab.store.runs["w"][0]) == 1 + (state == "continued")


@simulated(schedulers=1)
async def test_an_event_after_the_timeout_is_too_late_even_if_no_reminder_fired(lab):
    await lab.deploy(policy=timeout(5))
    await lab.begin("w", "approval", 0)
    lab.world.schedulers[0].kill()
    await asyncio.sleep(5.5)
    assert lab.status("w") == Status.RUNNING
    await lab.approve("w")
    assert lab.status("w") == Status.TERMINATED
    assert "eventRaised" not in lab.kinds("w")


@simulated()
async def test_it_runs_on_through_an_outage(lab):
    [sidecar] = await lab.deploy(policy=timeout(HOUR))
    await lab.begin("w", "approval", 0)
    sidecar.kill()
    await asyncio.sleep(HOUR)
    sidecar.start()
    await lab.reaches("w", Status.TERMINATED, within=2)


@simulated()
async def test_it_does_not_count_the_wait_for_a_slot_or_a_start_time(lab):
    [sidecar] = await lab.deploy(policy=timeout(30, max_running=MaxRunning("*", 1)))
    began, later = now(), request("later", "approval", 0)
    later.scheduledStartTimestamp.FromMicroseconds(lab.clock.now() + 100 * SECOND)
    await sidecar.call("start", later)
    await lab.start("a", "approval", 0)
    await lab.start("b", "approval", 0)
    await times_out(lab, "b", began + 60)
    await times_out(lab, "later", began + 130)


@pytest.mark.parametrize("restart", [False, True])
@pytest.mark.parametrize(("before", "after"), [(None, 400), (HOUR, 400), (300, 400), (300, None)])
@simulated()
async def test_an_edit_reaches_a_sleeping_workflow(lab, before, after, restart):
    [sidecar] = await lab.deploy(policy=timeout(before))
    began = now()
    await lab.begin("w", "approval", 0)
    await asyncio.sleep(100)
    edit(lab, **timeout(after))
    if restart:
        sidecar.start()
    if after:
        await times_out(lab, "w", began + after)
    else:
        await asyncio.sleep(400)
        assert (lab.status("w"), lab.store.rows["w"].due_at) == (Status.RUNNING, None)


@simulated()
async def test_one_that_the_first_release_finished_is_left_as_it_is(lab):
    await lab.deploy(policy=timeout(5))
    await lab.start("w", "chain", {"steps": 1})
    await lab.output("w", within=1)
    await lab.plant("w", lambda draft: draft.header.MergeFrom(Header(times_out_at=1, queued=True)))
    await lab.call("raise_event", "w", "approve", None)
    row = lab.store.rows["w"]
    assert (row.status, row.due_at, row.needs_worker) == (Status.COMPLETED, None, False)


@simulated()
async def test_retention_by_name_goes_before_the_apps(lab):
    kept = WorkflowPolicy("ch*", retention={Status.COMPLETED: 5})
    await lab.deploy(retention=50, policy={"workflow_policies": (kept,)})
    await lab.start("short", "chain", {"steps": 1})
    await lab.start("other name", "fan", {"steps": 1})
    await lab.begin("other status", "chain", {"steps": 1, "seconds": 9})
    await lab.call("terminate", "other status", None, True)
    await lab.reaches("short", Status.PURGED, within=6)
    await asyncio.sleep(40)
    assert sorted(lab.store.rows) == ["other name", "other status"]
    await asyncio.sleep(10)
    assert not lab.store.rows
