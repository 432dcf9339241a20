"""`maxRunning`: how many workflows are started and unfinished, across replicas."""

import asyncio
from dataclasses import replace

import pytest

from perdure.wire import taskhub_pb2 as pb
from perdure_sidecar.core import slots
from perdure_sidecar.core.commands import end_terminated
from perdure_sidecar.core.policy import MaxRunning, WorkflowPolicy
from perdure_sidecar.core.records import Status
from perdure_sidecar.core.starts import Ticket
from perdure_sidecar.runtime.dispatch import admission
from tests.recovery.lab import TAKEOVER, both_paths, now, simulated
from tests.simulation.clients import request
from tests.simulation.loop import until


def at_most(limit, glob="approval"):
    return {"workflow_policies": (WorkflowPolicy(glob, max_running=MaxRunning(glob, limit)),)}


def edit(lab, workflow_policies=()):
    lab.app.policy = replace(lab.app.policy, workflow_policies=workflow_policies)
    for sidecar in lab.app.sidecars:
        sidecar.reconfigure(policy=lab.app.policy)


def running(lab):
    return sorted(i for i, row in lab.store.rows.items() if row.status == Status.RUNNING)


async def only(lab, ids, within=1):
    await until(lambda: running(lab) == list(ids), within, lambda: running(lab))
    await asyncio.sleep(1)
    assert running(lab) == list(ids)


async def start_all(lab, ids):
    for instance_id in ids:
        await lab.start(instance_id, "approval", 0)
        await asyncio.sleep(0.05)  # A free slot goes to whichever is reported first.


@both_paths
@simulated(schedulers=1)
async def test_each_kind_of_end_lets_the_oldest_start_promptly(lab, fast_path):
    await lab.deploy(3, policy=at_most(2), fast_path=fast_path)
    await start_all(lab, "zyxwvut")
    await only(lab, "yz")
    await lab.approve("z")
    await only(lab, "xy")
    await lab.call("terminate", "w", None, True)  # It has no slot to free.
    await lab.call("terminate", "y", None, True)
    await only(lab, "vx")
    await lab.call("purge", "x", True, True)
    await only(lab, "uv")
    gauges = [lab.app.metric(f"max_running_{each}") for each in ("limit", "running", "waiting")]
    assert gauges == [2, 2, 1]


@simulated()
async def test_waiting_is_no_fault_and_costs_no_reminder_or_load(lab, monkeypatch):
    monkeypatch.setattr(admission, "MAX_UNSTARTED", 2)
    [sidecar] = await lab.deploy(policy=at_most(1))
    await start_all(lab, "abcd")
    await asyncio.sleep(200)
    began, lab.reads[:] = now(), []
    await lab.start("e", "approval", 0, wait=10)
    assert now() - began < 0.5
    assert (await lab.call("get", "b", False)).workflowStatus == Status.PENDING
    sidecar.add_worker()
    await asyncio.sleep(200)
    assert not [i for _, i, whole in lab.reads if whole and i in "bcd"]
    assert await sidecar.jobs.held(None, None, 10) == []
    assert (lab.recoveries(), lab.warnings, running(lab)) == ({}, [], ["a"])


@simulated()
async def test_a_queue_longer_than_memory_holds_stays_in_order(lab, monkeypatch):
    monkeypatch.setattr(slots, "WINDOW", 3)
    await lab.deploy(policy=at_most(1))
    ids = [f"w{i}" for i in range(10, 0, -1)]
    await start_all(lab, ids)
    assert "at least 3" in (await lab.call("explain", "w1")).waits[0].detail
    for instance_id in ids:
        await only(lab, [instance_id])
        await lab.approve(instance_id)
    await only(lab, [])
    assert slots.row_id("approval") not in lab.store.rows


@simulated(schedulers=1)
async def test_the_count_outlives_the_sidecar_that_kept_it_and_an_end_that_nobody_reported(lab):
    await lab.deploy(2, policy=at_most(2))
    await start_all(lab, "abcd")
    await only(lab, "ab")
    keeper = lab.app.owner_of(slots.row_id("approval"))
    keeper.kill()
    terminate = pb.ExecutionTerminatedEvent()
    await lab.plant("a", lambda draft: end_terminated(draft, terminate))
    await only(lab, "bc", within=TAKEOVER + 2)


@simulated()
async def test_a_lost_report_costs_at_most_a_minute(lab):
    await lab.deploy(policy=at_most(1))
    await start_all(lab, "ab")
    await only(lab, "a")
    await lab.plant("a", lambda draft: end_terminated(draft, pb.ExecutionTerminatedEvent()))
    await only(lab, "b", within=60)


@simulated(schedulers=1)
async def test_a_sidecar_that_missed_a_grant_cannot_give_out_the_same_slot(lab):
    await lab.deploy(2, policy=at_most(1))
    keeper = lab.app.owner_of(slots.row_id("approval"))
    await lab.plant_start("other", "approval", 0)
    ticket = Ticket(lab.store.rows["other"].created_at, "other")
    await lab.plant(slots.row_id("approval"), lambda draft: slots.record(draft, [ticket], []))
    await lab.start(lab.id_on(keeper), "approval", 0)
    await only(lab, ["other"])


@simulated()
async def test_children_pass_and_a_new_generation_keeps_its_slot(lab):
    await lab.deploy(policy=at_most(1, "*"))
    await lab.start("a", "collector", [])
    await lab.start("b", "family", {"children": 3})
    for item in "123":
        await lab.call("raise_event", "a", "item", item)
        await asyncio.sleep(30)
        assert running(lab) == ["a"]
    await lab.call("raise_event", "a", "item", '"last"')
    await lab.outputs(["a", "b", "b/detached"], within=3)
    detached, parent = (lab.store.last(i).history for i in ("b/detached", "b"))
    assert detached[0].timestamp.ToNanoseconds() > parent[-1].timestamp.ToNanoseconds()


@simulated()
async def test_a_suspended_or_scheduled_one_is_passed_over_until_it_is_ready(lab):
    [sidecar] = await lab.deploy(policy=at_most(1))
    later = request("later", "approval", 0)
    later.scheduledStartTimestamp.FromMicroseconds(lab.clock.now() + 20_000_000)
    await sidecar.call("start", later)
    await start_all(lab, "abcd")
    await lab.call("suspend", "b", None)
    await lab.approve("a")
    await only(lab, "c")
    await lab.call("resume", "b", None)
    await asyncio.sleep(30)
    for ending, following in (("c", "later"), ("later", "b"), ("b", "d")):
        await lab.approve(ending)
        await only(lab, [following])


@simulated()
async def test_a_rerun_waits_with_its_activities(lab):
    [sidecar] = await lab.deploy(policy=at_most(1, "*"))
    await lab.start("source", "chain", {"steps": 2})
    await lab.output("source", within=1)
    await lab.start("a", "approval", 0)
    again = pb.RerunWorkflowFromEventRequest(
        sourceInstanceID="source", eventID=1, newInstanceID="again"
    )
    await sidecar.call("rerun", again)
    await asyncio.sleep(70)
    assert (lab.status("again"), lab.body_starts("again")) == (Status.PENDING, [])
    await lab.approve("a")
    assert await lab.output("again", within=1) == ["0", "1"]


@simulated(schedulers=1)
async def test_edits_count_those_that_run_already_and_end_none(lab):
    await lab.deploy(2)
    await start_all(lab, "ab")
    edit(lab, **at_most(1))
    await start_all(lab, "cdefg")
    await lab.approve("a")
    await only(lab, "b")
    edit(lab, **at_most(2))
    await only(lab, "bc")
    edit(lab, **at_most(3, "app*"))
    await only(lab, "bcd")
    edit(lab)
    await only(lab, "bcdefg")


@simulated()
async def test_a_restart_without_the_limit_starts_those_that_waited(lab):
    [sidecar] = await lab.deploy(policy=at_most(1))
    await start_all(lab, "abc")
    await only(lab, "a")
    sidecar.start(policy=replace(lab.app.policy, workflow_policies=()))
    await only(lab, "abc", within=5)


@simulated(schedulers=1)
async def test_explain_gives_the_place_and_an_estimate_that_comes_true(lab):
    await lab.deploy(2, policy=at_most(1))
    for number in range(20):
        await lab.start(f"w{number}", "approval", 2)
    await asyncio.sleep(11)
    explained, asked_at = await lab.call("explain", "w15"), now()
    assert explained.headline == "Waiting for a slot under maxRunning."
    [wait] = explained.waits
    assert (
        "maxRunning is 1 for workflows named 'approval'. Running: 1. Ahead of it: 9." in wait.detail
    )
    await lab.reaches("w15", Status.RUNNING, within=120)
    estimate = int(wait.detail.rpartition("about ")[2].removesuffix("s."))
    assert estimate == pytest.approx(now() - asked_at, rel=0.15)
