"""A sidecar that hears of its pod's end lets its workers finish, ahead of its own stop."""

import asyncio

from perdure.limits import ACTIVITY, LimitKey
from perdure_sidecar.core.records import Status
from perdure_sidecar.runtime.settings import Limit
from tests.recovery.lab import both_paths, now, simulated


async def finish_work(sidecar):
    """Returns the seconds that it took."""
    began = now()
    await sidecar.process.call(sidecar.replica.finish_work)
    return now() - began


async def start_jobs(lab, count, seconds):
    plan = {"steps": 1, "seconds": seconds}
    return [await lab.begin(f"w{i}", "chain", plan) for i in range(count)]


@both_paths
@simulated(schedulers=1)
async def test_replacing_every_replica_repeats_nothing_and_keeps_the_limit(lab, fast_path):
    old = await lab.deploy(2, fast_path=fast_path, global_activity_limit=Limit(6))
    lab.world.bodies.limits = {(lab.app.id, LimitKey(ACTIVITY)): 6}
    jobs = await start_jobs(lab, 20, seconds=15)
    await lab.bodies_running(6)
    for sidecar in old:
        await lab.add_replica()
        assert await finish_work(sidecar) < 15.5
        sidecar.worker.kill()
        began = now()
        await sidecar.stop()
        assert now() - began < 0.5
    assert await lab.outputs(jobs, within=65) == [["0"]] * 20
    assert [lab.body_starts(job) for job in jobs] == [[1]] * 20


@simulated(schedulers=1)
async def test_the_last_replica_stores_the_outcomes_and_goes_on_serving_clients(lab):
    [last] = await lab.deploy()
    jobs = await start_jobs(lab, 2, seconds=15)
    await finish_work(last)
    await lab.start("late", "chain", {"steps": 1})
    assert lab.status("late") == Status.PENDING
    last.worker.kill()
    await last.stop()
    await lab.add_replica()
    await lab.outputs([*jobs, "late"], within=5)
    assert [lab.body_starts(job) for job in jobs] == [[1]] * 2


@simulated(schedulers=1)
async def test_an_idle_replica_is_done_at_once(lab):
    idle, _ = await lab.deploy(2)
    assert await finish_work(idle) < 0.1


@both_paths
@simulated(schedulers=1)
async def test_what_a_worker_leaves_unanswered_waits_for_the_sidecars_stop(lab, fast_path):
    """The app may be running it until then, though its stream has closed."""
    [old] = await lab.deploy(fast_path=fast_path)
    jobs = await start_jobs(lab, 4, seconds=100)
    await lab.bodies_running(4)
    await lab.add_replica()
    finishing = asyncio.create_task(finish_work(old))
    await asyncio.sleep(5)
    old.worker.kill()
    assert await finishing < 5.2
    await asyncio.sleep(60)
    assert [lab.body_starts(job) for job in jobs] == [[1]] * 4
    await old.stop()
    await lab.bodies_running(4, within=2)
    await lab.outputs(jobs, within=101)
