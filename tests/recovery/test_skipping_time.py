"""A sidecar that skips time. Here the virtual clock stands for real time."""

import asyncio

import pytest

from perdure.instants import SECOND, to_timestamp
from perdure.wire import state_pb2 as st
from perdure_sidecar.core.errors import InvalidRequest, Unavailable
from perdure_sidecar.core.policy import ActivityPolicy, MaxRunning, WorkflowPolicy
from perdure_sidecar.core.records import Status
from perdure_sidecar.runtime.skipping.clock import MARK_ID, clock_for
from perdure_sidecar.stores.protocol import StoreUnusable
from tests.recovery.lab import both_paths, now, simulated
from tests.simulation import schedules
from tests.simulation.blobs import GRACE, offload
from tests.simulation.clients import request
from tests.simulation.workflows import TIMED

HOUR, DAY = 3600, 86400


def skipper(lab):
    return lab.app.sidecars[0].engine.skipper()


def skipped(lab):
    """In hours, so that the real time of a few commits does not show."""
    return round(skipper(lab).clock.skipped / SECOND / HOUR, 1)


async def advance(lab, seconds):
    await lab.app.sidecars[0].process.call(skipper(lab).advance, seconds)


async def ends(lab, instance_id, within=2):
    """Waits as a client does, and returns whether the workflow ended in time."""
    try:
        await asyncio.wait_for(lab.call("wait_for_completion", instance_id, True), within)
    except TimeoutError:
        return False
    return True


@both_paths
@simulated()
async def test_it_jumps_only_for_a_client_and_only_while_not_paused(lab, fast_path):
    await lab.deploy(skip_time=True, fast_path=fast_path)
    await lab.begin("w", "sleeper", 30 * DAY)
    await asyncio.sleep(2)
    skipper(lab).paused = True
    waiting = asyncio.ensure_future(ends(lab, "w", within=4))
    await asyncio.sleep(2)
    assert skipped(lab) == 0

    skipper(lab).paused = False

    assert await waiting
    assert (await lab.output("w", 0), skipped(lab)) == ("after", 720)
    assert not lab.recoveries()


@simulated()
async def test_only_a_finite_timer_of_the_awaited_tree_makes_it_jump(lab):
    policies = (WorkflowPolicy("tree", timeout=DAY),)
    await lab.deploy(skip_time=True, policy={"workflow_policies": policies})
    await lab.begin("bystander", "sleeper", HOUR)
    await lab.begin("endless", "tree", {"children": 2})
    await lab.begin("too-far", "approval", 300 * 365 * DAY)
    await lab.begin("suspended", "approval", HOUR)
    await lab.call("suspend", "suspended", None)

    for instance_id in ("endless", "too-far", "suspended"):
        assert not await ends(lab, instance_id)
    assert skipped(lab) == 0


@simulated()
async def test_it_follows_scheduled_starts_children_and_generations(lab):
    await lab.deploy(skip_time=True)
    later = request("w", "naps", {"rounds": 3, "seconds": DAY})
    later.scheduledStartTimestamp.CopyFrom(to_timestamp(lab.clock.now() + DAY * SECOND))
    await lab.call("start", later, 0)
    await lab.begin("sooner", "sleeper", HOUR)
    await lab.begin("later", "sleeper", 10 * DAY)

    assert await ends(lab, "w")

    assert (lab.status("w"), skipped(lab)) == (Status.COMPLETED, 4 * 24)
    assert lab.store.rows["sooner"].updated_at < lab.clock.now() + HOUR * SECOND + SECOND
    assert (lab.status("sooner"), lab.status("later")) == (Status.COMPLETED, Status.RUNNING)


@both_paths
@simulated()
async def test_an_activity_holds_the_clock_and_its_timeout_keeps_real_time(lab, fast_path):
    policy = {"activity_policies": (ActivityPolicy(TIMED, timeout=5),)}
    await lab.deploy(skip_time=True, fast_path=fast_path, policy=policy)
    await lab.start("race", "race", {"activity": 3, "timer": HOUR})
    assert await ends(lab, "race", within=5)
    assert await lab.output("race", 0) == ["activity", "timer"]

    await lab.begin("in-time", "hurried", {"seconds": 4})
    await lab.begin("late", "hurried", {"seconds": 8})
    await advance(lab, DAY)
    assert await lab.outputs(["in-time", "late"], 0) == ["result", "timed out"]


@simulated()
async def test_work_that_waits_for_a_worker_holds_the_clock(lab):
    [sidecar] = await lab.deploy(skip_time=True)
    await lab.begin("w", "chat", HOUR)
    sidecar.worker.kill()
    await asyncio.sleep(1)
    await lab.approve("w")

    assert not await ends(lab, "w")
    with pytest.raises(Unavailable, match=r"moved by only 0 s.*'w' has work.*worker is connected"):
        await advance(lab, DAY)

    sidecar.start_worker()
    assert await ends(lab, "w")
    assert await lab.output("w", 0) == 1


@both_paths
@simulated()
async def test_advancing_deals_with_everything_on_the_way(lab, fast_path):
    policies = (
        WorkflowPolicy("approval", timeout=5 * HOUR),
        WorkflowPolicy("sleeper", max_running=MaxRunning("sleeper", 1)),
    )
    [sidecar] = await lab.deploy(
        skip_time=True, fast_path=fast_path, policy={"workflow_policies": policies}
    )
    await schedules.call(sidecar, "create", schedules.definition("job", "@every 1h"), False)
    await lab.start("overdue", "approval", 0)
    for number in range(7):
        await lab.start(f"queued-{number}", "sleeper", HOUR)

    await advance(lab, 6 * HOUR)

    statuses = [lab.status(f"queued-{number}") for number in range(7)]
    assert statuses == [Status.COMPLETED] * 6 + [Status.RUNNING]
    assert lab.status("overdue") == Status.TERMINATED
    assert len(schedules.runs_of(lab.store, "job")) == 6
    assert skipper(lab).clock.skipped == 6 * HOUR * SECOND


@simulated()
async def test_a_timer_that_a_jump_brings_near_fires_in_real_time(lab):
    await lab.deploy(skip_time=True)
    await lab.begin("w", "approval", DAY)
    await advance(lab, DAY - 3)

    assert lab.status("w") == Status.RUNNING
    assert await lab.output("w", within=3.1) == "timed out"


@simulated()
async def test_retention_keeps_real_time(lab):
    await lab.deploy(skip_time=True, retention=10)
    await advance(lab, DAY)
    await lab.start("w", "chain", {"steps": 1})
    await advance(lab, 365 * DAY)
    began = now()

    await lab.reaches("w", Status.PURGED, within=11.1)
    assert now() - began > 9


@simulated()
async def test_a_jump_does_not_age_a_blob_that_is_yet_to_be_committed(lab):
    await lab.deploy(skip_time=True, offload=offload())
    await lab.begin("w", "approval", 0)
    await advance(lab, DAY)
    blobs = lab.store.target.blobs
    await lab.store.target.put(fresh := f"{next(iter(blobs))}0", b"0")

    await asyncio.sleep(GRACE * 0.8)
    assert fresh in blobs
    await asyncio.sleep(GRACE * 0.3)
    assert fresh not in blobs


@simulated()
async def test_the_clock_survives_a_restart_and_has_a_limit(lab):
    [sidecar] = await lab.deploy(skip_time=True)
    await lab.begin("w", "sleeper", 2 * DAY)
    await advance(lab, DAY)
    sidecar.start()
    await lab.balanced()

    assert skipped(lab) == 24
    assert await ends(lab, "w")
    with pytest.raises(InvalidRequest, match="200 years"):
        await advance(lab, 200 * 365 * DAY)
    assert skipped(lab) == 48


@simulated()
async def test_a_marked_store_needs_the_flag_and_a_format_that_is_known(lab):
    await lab.deploy(skip_time=True)
    with pytest.raises(StoreUnusable, match="made for tests with --skip-time"):
        await clock_for(lab.store, lab.clock, skip_time=False)

    await lab.corrupt(MARK_ID, st.Header(format=99, phase=Status.PURGED).SerializeToString())
    with pytest.raises(StoreUnusable, match="newer format"):
        await clock_for(lab.store, lab.clock, skip_time=True)


@pytest.mark.parametrize("holds", ["workflow", "schedule"])
@simulated()
async def test_a_store_that_is_in_use_is_refused_and_left_unmarked(lab, holds):
    [sidecar] = await lab.deploy()
    if holds == "workflow":
        await lab.begin("w", "approval", 0)
    else:
        await schedules.call(sidecar, "create", schedules.definition("job", "@every 1h"), False)

    with pytest.raises(StoreUnusable, match="run in real time"):
        await clock_for(lab.store, lab.clock, skip_time=True)
    assert await clock_for(lab.store, lab.clock, skip_time=False) is lab.clock
