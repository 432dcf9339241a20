"""Seeded faults, under which no two members that hold a lease may drive the same shard."""

import asyncio

import pytest

from tests.support.memory_transport import Fate
from tests.support.placement_cluster import Cluster, settled, until, virtual


def inject(cluster, leaving):
    rng, network = cluster.rng, cluster.network
    scheduler = rng.choice([cluster.leader or cluster.schedulers[0], *cluster.schedulers[1:]])
    sidecar = rng.choice(cluster.running)
    pair = rng.sample([scheduler.name, sidecar.name], 2)
    later, seconds = asyncio.get_running_loop().call_later, rng.uniform(0.5, 12)

    def replace_scheduler():
        if scheduler.host.up:
            scheduler.kill(silently=rng.random() < 0.5)
            later(seconds, cluster.restart, scheduler)

    def replace_sidecar():
        sidecar.kill(silently=rng.random() < 0.5)
        cluster.add(sidecar.name)

    async def leave():
        sidecar.membership.drain()
        await asyncio.sleep(seconds / 10)
        sidecar.lost = True  # From here on it has given up its lease.
        await sidecar.membership.leave()
        sidecar.kill()

    def roll_sidecar():
        if sidecar not in leaving:
            leaving[sidecar] = asyncio.create_task(leave())
            cluster.add(f"sidecar-{cluster.started}")

    def cut(*schedulers):
        for each in schedulers:
            each.etcd.cut = True
            later(seconds, lambda each=each: setattr(each.etcd, "cut", not each.host.up))

    def partition(fault, *names, **options):
        fault(*names, **options)
        later(seconds, network.heal, *names)

    def slow_prepare():
        sidecar.may_prepare.clear()
        later(seconds, sidecar.may_prepare.set)

    rng.choice(
        [
            replace_scheduler,
            replace_sidecar,
            roll_sidecar,
            slow_prepare,
            cluster.kv.wipe,
            lambda: cut(scheduler),
            lambda: cut(*cluster.schedulers),
            lambda: setattr(scheduler.etcd, "unknown_outcomes", rng.choice([0, 0.4])),
            lambda: partition(network.isolate, sidecar.name),
            lambda: partition(network.isolate, sidecar.name),
            lambda: partition(network.isolate, scheduler.name),
            lambda: partition(network.drop, *pair, both_ways=False),
            lambda: partition(network.refuse, *pair),
            lambda: network.stall(*pair, seconds),
            lambda: network.reset(*pair),
            lambda: sidecar.membership.report_workers(rng.random() < 0.5),
        ]
    )()


@pytest.mark.parametrize("seed", range(12))
@virtual
async def test_leases_exclude_each_other_and_the_cluster_recovers(seed):
    async with Cluster(seed) as cluster:
        await cluster.start("abc")
        cluster.network.odds = {Fate.LATE: 0.2, Fate.DOUBLED: 0.2, Fate.LOST_REPLY: 0.2}
        leaving = {}
        for _ in range(25):
            inject(cluster, leaving)
            await asyncio.sleep(cluster.rng.expovariate(1 / 3))
        for scheduler in cluster.schedulers:
            scheduler.etcd.unknown_outcomes = 0
        await asyncio.sleep(12)  # Every fault has ended by then.
        await until(lambda: settled(cluster.running), 15)
        assert [sidecar.refusal for sidecar in cluster.sidecars if sidecar.refusal] == []
