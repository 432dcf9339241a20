"""The sweep reads indexes, and loads only instances that it has to act on."""

import asyncio

import pytest

from perdure_sidecar.core.records import Status
from perdure_sidecar.runtime.settings import Limit, Periods
from tests.recovery.lab import NEVER, approve, both_paths, now, simulated
from tests.recovery.meddling import HeldTurns

UNLOADED = 66


@both_paths
@simulated()
async def test_sleeping_instances_are_not_read_even_across_a_restart(lab, fast_path):
    [sidecar] = await lab.deploy(fast_path=fast_path, retention=10_000)
    await lab.begin("for an event", "approval", 0)
    await lab.begin("retained", "chain", {"steps": 0})
    await lab.begin("suspended", "approval", 0)
    await lab.call("suspend", "suspended", None)
    await lab.approve("suspended")
    await lab.begin("for a timer", "approval", 600)
    due = now() + 600
    await asyncio.sleep(UNLOADED)
    lab.reads.clear()

    await asyncio.sleep(200)
    sidecar.kill()
    sidecar.start()
    await asyncio.sleep(100)
    assert await lab.reminders.stored() == ["next-alarm"] * 2
    await asyncio.sleep(due - 1 - now())
    assert (lab.reads, await lab.reminders.stored()) == ([], ["next-alarm", "timer"])
    assert await lab.output("for a timer", within=1.2) == "timed out"


@both_paths
@simulated()
async def test_instances_are_not_read_while_there_is_no_worker(lab, fast_path):
    [sidecar] = await lab.deploy(fast_path=fast_path)
    await lab.begin("working", "chain", {"steps": 1, "seconds": 1})
    sidecar.worker.kill()
    await lab.start("pending", "chain", {"steps": 1})
    await asyncio.sleep(UNLOADED)
    lab.reads.clear()

    await asyncio.sleep(200)
    sidecar.kill()
    sidecar.start()
    await asyncio.sleep(200)
    assert lab.reads == []
    sidecar.start_worker()
    assert await lab.outputs(["working", "pending"], within=1.5) == [["0"], ["0"]]


@both_paths
@simulated()
async def test_instances_are_not_read_while_their_activities_queue_or_run(lab, fast_path):
    await lab.deploy(fast_path=fast_path, activity_limit=Limit(1))
    plan = {"steps": 1, "seconds": 300}
    orders = [await lab.begin(f"w{i}", "chain", plan) for i in range(3)]
    await asyncio.sleep(UNLOADED)
    lab.reads.clear()
    await asyncio.sleep(200)
    assert lab.reads == []
    assert await lab.outputs(orders, within=640) == [["0"]] * 3
    assert lab.recoveries() == {}


@both_paths
@simulated()
async def test_instances_are_not_read_while_their_turns_queue(lab, fast_path):
    patient = Periods(turn_redelivery=NEVER)
    [sidecar] = await lab.deploy(fast_path=fast_path, workflow_limit=Limit(1), periods=patient)
    held = HeldTurns(sidecar)
    orders = [await lab.start(f"w{i}", "chain", {"steps": 0}) for i in range(3)]
    await asyncio.sleep(UNLOADED + 5)
    lab.reads.clear()
    await asyncio.sleep(200)
    assert lab.reads == []
    await held.release()
    assert await lab.outputs(orders, within=1) == [[]] * 3
    assert lab.recoveries() == {}


@pytest.mark.parametrize("query", ["due", "needing_worker"])
@simulated()
async def test_a_sweep_that_the_store_fails_is_repeated_within_seconds(lab, query):
    [sidecar] = await lab.deploy()
    await lab.begin("timer", "approval", 2)
    sidecar.kill()
    await lab.plant_start("start", "chain", {"steps": 0})
    sidecar.link.refuses = lambda method, *_: method == query
    sidecar.start()
    await asyncio.sleep(10)
    assert lab.status("timer" if query == "due" else "start") != Status.COMPLETED
    sidecar.link.refuses = lambda *_: False
    assert await lab.outputs(["timer", "start"], within=3) == ["timed out", []]


@simulated()
async def test_it_pages_through_more_than_fits_in_one_query(lab):
    [sidecar] = await lab.deploy(retention=5)
    sidecar.kill()
    orders = [f"w{i}" for i in range(520)]
    for order in orders:
        await lab.plant_start(order, "chain", {"steps": 0})
    sidecar.start()
    assert await lab.outputs(orders, within=3) == [[]] * len(orders)
    sidecar.kill()
    await asyncio.sleep(5)
    assert len(lab.store.rows) == len(orders)
    sidecar.start()
    await asyncio.sleep(2)
    assert lab.store.rows == {}


@both_paths
@simulated()
async def test_it_finds_another_sidecars_inbox_entry_behind_a_long_activity(lab, fast_path):
    await lab.deploy(fast_path=fast_path)
    await lab.begin("w", "impatient", 3600)
    await asyncio.sleep(2 * UNLOADED)
    await lab.plant("w", approve())
    await lab.reaches("w", Status.COMPLETED, within=61)
