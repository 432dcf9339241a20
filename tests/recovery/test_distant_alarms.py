"""The scheduler holds only the near future, and distant alarms still fire on time."""

import asyncio

import pytest

from perdure.instants import after, seconds_between
from perdure.jobs import Job, JobKey
from perdure.placement import ALL_SHARDS, shard_of
from perdure_sidecar.core.records import Status
from perdure_sidecar.runtime.instances import reads
from perdure_sidecar.runtime.reconcile import sweep
from perdure_sidecar.runtime.reminders import writer
from perdure_sidecar.runtime.reminders.alarms import NEXT_ALARM, shard_key
from perdure_sidecar.runtime.settings import Periods
from tests.recovery.lab import both_paths, now, simulated

QUICK = Periods(sweep_interval=5, reaper_idle_ttl=2, reaper_scan_interval=1)
"""An alarm is near in its last 10 s."""


def ids_in(shard, number):
    return [i for n in range(600 * number) if shard_of(i := f"w{n}") == shard][:number]


async def held(lab):
    """The name of each reminder, and the seconds until it is due."""
    jobs = await lab.reminders.jobs()
    return sorted((job.key.name, seconds_between(lab.clock.now(), job.due_at)) for job in jobs)


def test_each_shards_reminder_is_routed_to_that_shard():
    assert all(shard_of(shard_key(shard).instance_id) == shard for shard in ALL_SHARDS)


@both_paths
@simulated()
async def test_many_workflows_share_one_reminder_and_all_wake_on_time(lab, fast_path, monkeypatch):
    monkeypatch.setattr(sweep, "PAGE", 7)
    monkeypatch.setattr(reads, "PAGE", 7)
    monkeypatch.setattr(writer, "MAX_BATCH", 5)
    await lab.deploy(fast_path=fast_path, retention=200)
    orders, began = ids_in(7, 60), now()
    await asyncio.gather(*(lab.begin(order, "approval", 300) for order in orders))
    await asyncio.sleep(70)
    assert await lab.reminders.stored() == [NEXT_ALARM]

    assert await lab.outputs(orders, within=began + 301 - now()) == ["timed out"] * 60
    await asyncio.sleep(began + 302 - now())
    assert await lab.reminders.stored() == [NEXT_ALARM]
    await asyncio.sleep(began + 499.9 - now())
    assert len(lab.store.rows) == 60
    await asyncio.sleep(1.2)
    assert (lab.store.rows, await lab.reminders.stored()) == ({}, [])
    assert lab.reminders.fires(NEXT_ALARM) == 0


@simulated(schedulers=1)
async def test_a_shards_reminder_follows_its_earliest_alarm_and_waits_for_a_replica(lab):
    [sidecar] = await lab.deploy(fast_path=False, periods=QUICK)
    late, early, earliest = ids_in(7, 3)
    for order, seconds in ((late, 500), (earliest, 30), (early, 40)):
        await lab.begin(order, "approval", seconds)
    await asyncio.sleep(0.5)
    assert await held(lab) == [(NEXT_ALARM, pytest.approx(29, abs=1))]
    await lab.approve(earliest)
    await asyncio.sleep(6)
    assert await held(lab) == [(NEXT_ALARM, pytest.approx(33, abs=1))]

    sidecar.kill()
    await asyncio.sleep(40)
    assert await held(lab) == [(NEXT_ALARM, pytest.approx(-7, abs=1))]
    sidecar.start()
    assert await lab.output(early, within=3) == "timed out"
    await asyncio.sleep(1)
    assert await held(lab) == [(NEXT_ALARM, pytest.approx(451, abs=3))]


@pytest.mark.parametrize("fault", ["restart", "new replica", "wipe"])
@simulated(schedulers=1)
async def test_distant_timers_fire_on_time_after_a_fault(lab, fault):
    [sidecar] = await lab.deploy(fast_path=False, periods=QUICK)
    began, naps = now(), {f"w{n}": 25 + 2 * n for n in range(6)}
    await asyncio.gather(*(lab.begin(order, "approval", nap) for order, nap in naps.items()))
    await asyncio.sleep(1)
    if fault == "restart":
        sidecar.kill()
        sidecar.start()
    elif fault == "wipe":
        lab.world.etcd.wipe()
    else:
        assert await lab.add_replica() in map(lab.app.owner_of, naps)
    await asyncio.sleep(began + 14 - now())
    assert await lab.reminders.stored() == [NEXT_ALARM] * 6
    for order, nap in naps.items():
        assert await lab.output(order, within=began + nap + 0.5 - now()) == "timed out"


@simulated()
async def test_a_backlog_of_overdue_alarms_does_not_delay_one_that_comes_near(lab):
    [sidecar] = await lab.deploy(retention=3, periods=QUICK)
    await lab.begin("ended", "chain", {"steps": 0})
    await lab.begin("w", "approval", 30)
    due, load = now() + 30, lab.store.load

    async def slow_load(instance_id, sections):
        await asyncio.sleep(100 if instance_id == "ended" else 0)
        return await load(instance_id, sections)

    sidecar.kill()
    lab.store.load = slow_load
    await asyncio.sleep(5)
    sidecar.start()
    assert await lab.output("w", within=due + 0.2 - now()) == "timed out"
    assert lab.status("ended") == Status.COMPLETED


@simulated()
async def test_a_near_reminder_goes_when_a_distant_alarm_takes_its_place(lab):
    await lab.deploy(fast_path=False, retention=1000)
    await lab.begin("w", "approval", 100)
    await asyncio.sleep(1)
    assert await lab.reminders.stored() == ["timer"]
    await lab.approve("w")
    await asyncio.sleep(1)
    assert await lab.reminders.stored() == [NEXT_ALARM]


@simulated(schedulers=1)
async def test_the_first_releases_reminders_for_distant_alarms_are_removed(lab):
    [sidecar] = await lab.deploy(fast_path=False, periods=QUICK)
    await lab.begin("w", "approval", 35)
    due, tomorrow = now() + 35, after(lab.clock.now(), 86_400)
    old = [Job(JobKey(f"old{n}", "retention"), "e", tomorrow) for n in range(1100)]
    old += [Job(JobKey("w", "timer"), "e", after(lab.clock.now(), 35))]
    await sidecar.jobs.write([*old, Job(shard_key(3), "", tomorrow)], [])
    sidecar.kill()
    sidecar.start()
    await asyncio.sleep(18)
    assert [job.key for job in await lab.reminders.jobs()] == [shard_key(shard_of("w"))]
    assert await lab.output("w", within=due + 0.2 - now()) == "timed out"
