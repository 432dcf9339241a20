"""Global limits in the simulated cluster. The audit fails any start above a limit."""

import asyncio
import functools
from itertools import pairwise

import pytest

from perdure.limits import ACTIVITY, WORKFLOW, LimitKey
from perdure_sidecar.core.records import Status
from perdure_sidecar.runtime.settings import Limit
from tests.simulation import loop
from tests.simulation.clients import request
from tests.simulation.loop import until
from tests.simulation.world import World
from tests.support.scale import sized

ALL, MAIL = LimitKey(ACTIVITY), LimitKey(ACTIVITY, "mail")


class Shop:
    def __init__(self, world, fast_path):
        self.world, self.fast_path = world, fast_path
        self.app = world.app()
        self._started = []

    async def deploy(self, limits, effective, sidecars=3, **settings):
        self.enforce(effective)
        for _ in range(sidecars):
            self.app.add_sidecar(fast_path=self.fast_path, **(limits | settings))
        await self.world.ready()
        await until(lambda: all(s.engine.context.shards for s in self.app.sidecars), 10)

    def enforce(self, effective):
        self.world.bodies.limits = {(self.app.id, key): n for key, n in effective.items()}

    async def fan(self, steps, seconds, name="mail", on=None):
        ids = (f"fan-{len(self._started)}-{i}" for i in range(10_000))
        instance_id = next(i for i in ids if on in (None, self.app.owner_of(i)))
        plan = {"steps": steps, "seconds": seconds, "name": name}
        sidecar = next(sidecar for sidecar in self.app.sidecars if sidecar.up)
        await sidecar.call("start", request(instance_id, "fan", plan))
        self._started.append((instance_id, list(range(steps))))
        return instance_id

    def done(self, instance_id):
        return self.app.store.last(instance_id).status == Status.COMPLETED

    async def finish(self, within):
        await until(lambda: all(self.done(i) for i, _ in self._started), within)
        assert [self.app.store.last(i).output for i, _ in self._started] == [
            output for _, output in self._started
        ]

    def running(self, name=None):
        return len(self.world.bodies.live(self.app, name))

    def peak(self, key):
        return self.world.bodies.peaks[self.app.id, key]


def simulated(test):
    @pytest.mark.parametrize("fast_path", [False, True], ids=["default", "fast"])
    @functools.wraps(test, assigned=("__name__", "__doc__"))
    def run(fast_path):
        async def main():
            world = World(schedulers=3)
            with world.watching_logs():
                await test(Shop(world, fast_path))
            assert world.audit.violations == []

        loop.run(main)

    del run.__wrapped__
    return run


def activities(total=None, **by_name):
    return {"global_activity_limit": Limit(total, by_name)}


def leader(world):
    return next(s for s in world.schedulers if s.process.alive and s.scheduler._placement.leading)


@simulated
async def test_one_fan_out_alone_reaches_the_whole_effective_limit(shop):
    await shop.deploy(activities(100), {ALL: 99})
    await shop.fan(300, seconds=2)
    await shop.finish(within=10)
    assert shop.peak(ALL) == 99


@simulated
async def test_a_saturated_name_holds_up_no_other(shop):
    await shop.deploy(activities(200, mail=5), {ALL: 198, MAIL: 3})
    mail = await shop.fan(30, seconds=2)
    other = await shop.fan(400, seconds=1, name="echo")
    await until(lambda: shop.done(other), 5)
    assert not shop.done(mail)
    await shop.finish(within=30)
    assert (shop.peak(ALL), shop.peak(MAIL)) == (198, 3)


@simulated
async def test_with_one_permit_for_three_sidecars_none_is_starved(shop):
    await shop.deploy(activities(1, mail=1), {ALL: 1, MAIL: 1})
    ids = [await shop.fan(20, seconds=0.3, on=sidecar) for sidecar in shop.app.sidecars]
    await until(lambda: any(map(shop.done, ids)), 60)
    started = [key[0] for key in shop.world.bodies.starts]
    assert min(map(started.count, ids)) >= 12
    await shop.finish(within=30)


@simulated
async def test_a_permit_does_not_lie_idle_on_a_sidecar_that_is_full(shop):
    await shop.deploy(activities(mail=1), {MAIL: 1}, sidecars=2, activity_limit=Limit(4))
    await asyncio.sleep(6)
    for sidecar, seconds in zip(shop.app.sidecars, (300, 5), strict=True):
        await shop.fan(4, seconds, name="echo", on=sidecar)
    await until(lambda: shop.running() == 8, 2)
    mails = [await shop.fan(1, seconds=0, on=sidecar) for sidecar in shop.app.sidecars]
    await until(lambda: shop.done(mails[1]), 10)


@simulated
async def test_work_drains_oldest_first(shop):
    await shop.deploy(activities(mail=1), {MAIL: 1}, sidecars=1)
    for _ in range(3):
        await shop.fan(10, seconds=0.2)
        await asyncio.sleep(0.2)
    await shop.finish(within=30)
    started = [instance_id for instance_id, _, _ in shop.world.bodies.starts]
    assert all(earlier <= later for earlier, later in pairwise(started))


@simulated
async def test_workflow_limits_count_turns_of_every_cause(shop):
    key = LimitKey(WORKFLOW, "sleeper")
    await shop.deploy({"global_workflow_limit": Limit(None, {"sleeper": 2})}, {key: 2})
    ids = [f"sleeper-{i}" for i in range(40)]
    sidecar = shop.app.sidecars[0]
    await asyncio.gather(*(sidecar.call("start", request(i, "sleeper", 1)) for i in ids))
    await until(lambda: all(map(shop.done, ids)), 30)
    assert shop.peak(key) == 2


@pytest.mark.slow
@simulated
async def test_losing_schedulers_and_etcd_never_lifts_it(shop):
    world = shop.world
    await shop.deploy(activities(mail=6), {MAIL: 6})
    # Either way the backlog outlasts the faults, and bodies end during every outage.
    steps, seconds = sized(usual=(56, 4.5), full=(167, 1.5))
    for sidecar in shop.app.sidecars:
        await shop.fan(steps, seconds, on=sidecar)
    for victims in ([leader], [leader], "all", "wipe", "all and wipe"):
        await until(lambda: shop.running() == 6, 30)
        killed = world.schedulers if "all" in victims else [leader(world)] * (victims != "wipe")
        for scheduler in killed:
            scheduler.kill()
        if "wipe" in victims:
            world.etcd.wipe()
        await asyncio.sleep(8)
        for scheduler in killed:
            scheduler.start()
        await asyncio.sleep(10)
    await shop.finish(within=150)
    assert set(world.bodies.starts.values()) == {1}


@simulated
async def test_a_long_body_keeps_its_permit_through_an_outage_and_a_wipe(shop):
    await shop.deploy(activities(mail=3), {MAIL: 3})
    await shop.fan(3, seconds=60, on=shop.app.sidecars[0])
    await until(lambda: shop.running() == 3, 5)
    await shop.fan(5, seconds=1, on=shop.app.sidecars[1])
    for scheduler in shop.world.schedulers:
        scheduler.kill()
    shop.world.etcd.wipe()
    await asyncio.sleep(20)
    for scheduler in shop.world.schedulers:
        scheduler.start()
    await shop.finish(within=50)


@pytest.mark.slow
@simulated
async def test_slots_do_not_leak_when_workers_sidecars_and_schedulers_are_killed(shop):
    world, rng = shop.world, shop.world.fork()
    await shop.deploy(activities(mail=5), {MAIL: 3})
    steps, seconds = sized(usual=(25, 1.6), full=(100, 0.4))
    for _ in range(5):
        await shop.fan(steps, seconds)
    for _ in range(12):
        await asyncio.sleep(rng.uniform(0, 4))
        sidecar, scheduler = rng.choice(shop.app.sidecars), rng.choice(world.schedulers)
        victim, restart = rng.choice(
            [
                (sidecar.worker, sidecar.start_worker),
                (sidecar, sidecar.start),
                (scheduler, scheduler.start),
            ]
        )
        victim.kill()
        await asyncio.sleep(rng.uniform(0, 2))
        restart()
    await shop.finish(within=200)
    await shop.fan(3, seconds=5)
    await until(lambda: shop.running() == 3, 2)


@simulated
async def test_a_changed_limit_applies_at_once_and_the_lowest_wins(shop):
    await shop.deploy({}, {})
    first, *others = sidecars = shop.app.sidecars
    first.reconfigure(**activities(6))
    await asyncio.sleep(6)
    shop.enforce({ALL: 6})
    await shop.fan(400, seconds=2, on=others[0])
    await until(lambda: shop.running() == 6, 2)

    for sidecar in others:
        sidecar.reconfigure(**activities(30))
    await asyncio.sleep(5)
    shop.enforce({ALL: 30})
    first.reconfigure(**activities(60))
    await until(lambda: shop.running() == 30, 2)

    first.reconfigure(**activities(3))
    await asyncio.sleep(0.1)
    shop.enforce({ALL: 3})
    await asyncio.sleep(5)
    await until(lambda: shop.running() == 3, 1)

    shop.enforce({})
    for sidecar in sidecars:
        sidecar.reconfigure(**activities())
    await shop.finish(within=5)


@simulated
async def test_it_combines_with_per_sidecar_limits(shop):
    await shop.deploy(activities(6), {ALL: 6}, activity_limit=Limit(2))
    await shop.fan(30, seconds=2)
    await shop.finish(within=15)
    assert shop.peak(ALL) == 6


@simulated
async def test_each_limit_and_the_backlog_are_measured(shop):
    await shop.deploy(activities(mail=5), {MAIL: 3})
    await shop.fan(10, seconds=30)
    await asyncio.sleep(10)

    def of_leader(name, /, **labels):
        samples = (s for family in leader(shop.world).registry.collect() for s in family.samples)
        wanted = {"namespace": "default", "app_id": "orders"} | labels
        return next(s.value for s in samples if s[:2] == (f"dapr_scheduler_{name}", wanted))

    mail = {"kind": "activity", "name": "mail"}
    names = ("configured", "effective", "inflight", "pending")
    assert [of_leader(f"concurrency_{name}", **mail) for name in names] == [5, 3, 3, 7]
    assert 9 <= of_leader("concurrency_oldest_wait_seconds", **mail) <= 10
    states = ("running", "limited", "waiting")
    assert [of_leader("workflow_backlog", state=state) for state in states] == [3, 7, 0]
    names = ("configured", "effective", "permits", "in_flight", "waiting")
    assert [shop.app.metric(f"limit_{name}", **mail) for name in names] == [15, 9, 3, 3, 7]
    assert 9 <= shop.app.metric("limit_oldest_wait_seconds", **mail) <= 10


@simulated
async def test_the_backlog_shows_work_that_has_no_worker_at_all(shop):
    await shop.deploy({}, {})
    for sidecar in shop.app.sidecars:
        sidecar.worker.kill()
    await asyncio.sleep(1)
    for _ in range(20):
        await shop.fan(1, seconds=0)
    await until(lambda: shop.app.metric("backlog", state="waiting") == 20, 6)
    shop.app.sidecars[0].start_worker()
    await shop.finish(within=15)
    await until(lambda: shop.app.metric("backlog") == 0, 6)
