"""The job service and its client under faults, on a virtual clock."""

import asyncio
from collections import Counter
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from perdure.job_messages import MAX_TEXT_CHARACTERS
from perdure.jobs import JobKey, SchedulerUnavailable
from perdure.placement import shard_of
from perdure.transport import Identity
from perdure_scheduler.jobs import layout
from perdure_scheduler.kv.protocol import Put, Transaction
from tests.support.schedulers import ORDERS, Cluster, job, until, virtual

IDS = [f"order-{n}" for n in range(200)]


def timers(delay):
    return [job(instance_id, delay) for instance_id in IDS]


def touches_jobs(transaction):
    return any(
        touches_jobs(op) if isinstance(op, Transaction) else op.key.startswith(layout.JOBS)
        for op in transaction.operations
    )


def hold_job_commits(*replicas):
    """Returns the events `held` and `release`. Only the first such commit is held."""
    held, release = asyncio.Event(), asyncio.Event()

    async def hold(transaction):
        if touches_jobs(transaction) and not held.is_set():
            held.set()
            await release.wait()

    for replica in replicas:
        replica.link.before_commit = hold
    return held, release


@virtual
async def test_replicas_share_the_jobs_and_leave_nothing_behind():
    async with Cluster() as cluster:
        replicas = cluster.replicas.values()
        assert sorted(replica.partitions for replica in replicas) == [10, 11, 11]
        client = await cluster.connect()
        await asyncio.gather(*(client.put(timer) for timer in timers(1)))
        await asyncio.sleep(3)
        assert sorted(client.ids) == sorted(IDS)
        assert await cluster.stored() == {}
        fired = [r.metric("dapr_scheduler_jobs_triggered_total", type="actor") for r in replicas]
        assert sum(fired) == 200
        assert min(fired) > 40
        assert sum(r.metric("dapr_scheduler_jobs_created_total") for r in replicas) == 200
        assert sum(r.metric("dapr_scheduler_trigger_latency_count") for r in replicas) == 200
        families = [family.name for family in cluster.replicas[0].registry.collect()]
        assert len(families) == len(set(families))
        # Two transactions to write them, and one from each replica to delete them.
        assert sum(touches_jobs(each) for r in replicas for each in r.link.commits) == 5


@virtual
async def test_ticks_and_failures_write_nothing():
    async with Cluster(1) as cluster:
        client = await cluster.connect(verdict=False)
        await client.put(job("janitor", period=1), job("retried", retry_interval=1))
        cluster.replicas[0].link.commits.clear()
        await asyncio.sleep(10)
        assert len(client.triggers) >= 20
        assert not any(map(touches_jobs, cluster.replicas[0].link.commits))


@virtual
async def test_a_killed_replicas_jobs_fire_within_six_seconds():
    async with Cluster() as cluster:
        client = await cluster.connect()
        await client.put(*timers(0.5))
        cluster.replicas[0].kill()
        await until(lambda: set(client.ids) == set(IDS), within=6)
        assert [cluster.replicas[n].partitions for n in (1, 2)] == [16, 16]

        before = client.reconnections
        await cluster.start(0)
        await until(lambda: client.reconnections > before, within=2)


@virtual
async def test_a_graceful_stop_hands_over_at_once_and_repeats_nothing():
    async with Cluster(2) as cluster:
        client = await cluster.connect()
        await client.put(*timers(0), *(job(f"next-{n}", 0.2) for n in range(200)))
        await until(lambda: len(client.ids) == 200)
        await asyncio.sleep(0.005)
        await cluster.replicas[0].stop()
        await asyncio.sleep(0.3)
        assert len(client.ids) == len(set(client.ids)) == 400


@virtual
async def test_a_stop_is_bounded_when_etcd_hangs():
    async with Cluster(1) as cluster:
        client = await cluster.connect()
        await client.put(job("a", 1))
        replica = cluster.replicas[0]
        replica.link.before_commit = lambda _: asyncio.Event().wait()
        await asyncio.sleep(1.5)
        await asyncio.wait_for(replica.stop(), 3.5)


@virtual
async def test_a_trigger_goes_to_the_latest_stream_that_declared_its_shard():
    async with Cluster() as cluster:
        first = await cluster.connect()
        second = await cluster.connect(shards={shard_of("a")})
        await first.put(job("a"), job("b"))
        await asyncio.sleep(1)
        assert (first.ids, second.ids) == (["b"], ["a"])

        second.task.cancel()
        await asyncio.sleep(1)
        await first.put(job("a"))
        await asyncio.sleep(1)
        assert first.ids == ["b", "a"]


@pytest.mark.parametrize("silently", [False, True])
@virtual
async def test_the_triggers_of_a_lost_stream_are_delivered_again(silently):
    async with Cluster() as cluster:
        successor = await cluster.connect()
        holder = await cluster.connect(verdict=None)
        await holder.put(*timers(0))
        await until(lambda: len(holder.ids) == 200)
        holder.host.crash(silently=silently)
        await until(lambda: sorted(successor.ids) == sorted(IDS), within=5.5 if silently else 0.1)


@virtual
async def test_an_answer_given_after_its_stream_broke_is_not_taken_for_another_trigger():
    async with Cluster(1) as cluster:
        client = await cluster.connect(verdict=None)
        await client.put(job("a"))
        await until(lambda: client.triggers)
        cluster.network.reset(client.name, "scheduler-0")
        await until(lambda: len(client.triggers) == 2)
        client.triggers[0].answer(True)
        await asyncio.sleep(1)
        assert list(await cluster.stored()) == ["a"]


@virtual
async def test_apps_and_namespaces_see_only_their_own_jobs():
    async with Cluster() as cluster:
        apps = [Identity("a", "b/c"), Identity("a/b", "c"), Identity("a", "b"), Identity("x", "b")]
        clients = [await cluster.connect(app) for app in apps]
        for app, client in zip(apps, clients, strict=True):
            await client.put(job("same", 1, execution=repr(app)))
        await asyncio.sleep(2)
        seen = [[trigger.job.execution_id for trigger in c.triggers] for c in clients]
        assert seen == [[repr(app)] for app in apps]


@settings(derandomize=True, deadline=None)
@given(*[st.text() | st.text("/%2F.\0")] * 4)
def test_any_names_come_back_from_their_key(namespace, app_id, instance_id, name):
    app, key = Identity(namespace, app_id), JobKey(instance_id, name)
    assert layout.parse_job_key(layout.job_key(app, key)) == (app, key)


@virtual
async def test_a_sidecar_cannot_run_as_an_app_that_its_certificate_does_not_name():
    async with Cluster(1) as cluster:
        other = Identity("default", "other")
        client = cluster.client(ORDERS, ["scheduler-0:50006"], certificate=other)
        with pytest.raises(SchedulerUnavailable, match="certificate is for default/other"):
            await client.put(job("a"))
        assert await cluster.stored() == {}


@virtual
async def test_the_longest_ids_fit_etcds_limits_and_longer_ones_are_refused():
    async with Cluster(1) as cluster:
        client = await cluster.connect()
        longest = [job(f"{n:02}".ljust(MAX_TEXT_CHARACTERS - 5, "€")) for n in range(15)]
        await client.put(*longest)
        await asyncio.sleep(1)
        assert (len(client.ids), await cluster.stored()) == (15, {})
        for bad in (job("x" * MAX_TEXT_CHARACTERS), job("a", period=0), job("a", period=1e999)):
            with pytest.raises(ValueError, match="job"):
                await client.put(bad)


@virtual
async def test_an_abandoned_write_that_lands_late_does_not_undo_a_newer_one():
    async with Cluster() as cluster:
        client = await cluster.connect()
        held, release = hold_job_commits(*cluster.replicas.values())
        await client.put(job("a", 100, execution="old"))
        assert held.is_set()
        await client.put(job("a", 100, execution="new"))
        release.set()
        await asyncio.sleep(1)
        assert (await cluster.stored())["a"].execution_id == "new"


@virtual
async def test_a_late_acknowledgement_does_not_delete_a_newer_job():
    async with Cluster(1) as cluster:
        client = await cluster.connect()
        await client.put(job("a", 1))
        held, release = hold_job_commits(cluster.replicas[0])
        await held.wait()
        await client.put(job("a", 100, execution="new"))
        release.set()
        await asyncio.sleep(1)
        assert (await cluster.stored())["a"].execution_id == "new"


@virtual
async def test_an_acknowledgement_from_before_a_wipe_spares_a_job_at_the_same_revision():
    async with Cluster(1) as cluster:
        client = await cluster.connect()
        await client.put(job("a", 1))
        (entry,) = (await cluster.kv.range(layout.JOBS)).entries
        await until(lambda: client.triggers)
        cluster.kv.wipe()
        while cluster.kv.revision < entry.revision:
            value = layout.encode_job(job("a", 100, execution="new"))
            cluster.kv._apply([Put(entry.key, value)])  # Before the replica can notice.
        await asyncio.sleep(5)
        assert (await cluster.stored())["a"].execution_id == "new"


@virtual
async def test_a_load_does_not_bring_back_a_job_that_was_overwritten_meanwhile():
    async with Cluster(1) as cluster:
        await (await cluster.connect()).put(job("a", 20))
        await cluster.replicas[0].stop()
        (entry,) = (await cluster.kv.range(layout.JOBS)).entries

        async def overwrite(page):
            if entry in page.entries:
                value = layout.encode_job(job("a", 30, execution="new"))
                await cluster.kv.commit(Transaction([], [Put(entry.key, value)]))
                await asyncio.sleep(0.1)

        (await cluster.start(0)).link.after_range = overwrite
        await asyncio.sleep(40)
        assert [trigger.job.execution_id for trigger in cluster.clients[0].triggers] == ["new"]


@pytest.mark.parametrize("fault", ["refuse", "drop"])
@virtual
async def test_with_every_scheduler_away_writes_fail_in_time_and_overdue_jobs_fire_later(fault):
    async with Cluster() as cluster:
        client = await cluster.connect()
        await client.put(*timers(10))
        before = client.reconnections
        for replica in cluster.replicas.values():
            getattr(cluster.network, fault)(client.name, replica.name)
        for _ in range(10):
            with pytest.raises(SchedulerUnavailable, match="scheduler-0:50006"):
                await asyncio.wait_for(client.put(job("a", 1000)), 6.1)
        assert client.jobs.connected_addresses == []
        cluster.network.heal()
        await until(lambda: set(client.ids) == set(IDS), within=1.5)
        assert client.reconnections > before
        await client.put(job("a"))


@virtual
async def test_writes_fail_over_from_a_silent_replica():
    async with Cluster() as cluster:
        client = await cluster.connect()
        for replica in cluster.replicas.values():
            cluster.network.drop(client.name, replica.name)
            await asyncio.wait_for(client.put(job(replica.name, 1000)), 3)
            cluster.network.heal()
            await asyncio.sleep(2)
        assert len(await cluster.stored()) == 3


@pytest.mark.parametrize("outage", [1.5, 30])
@virtual
async def test_an_etcd_outage_shows_in_readiness_and_ends_in_a_reconnection(outage):
    async with Cluster() as cluster:
        client = await cluster.connect()
        await client.put(*timers(outage / 2))
        before = client.reconnections
        for replica in cluster.replicas.values():
            replica.link.cut = True
        await asyncio.sleep(outage)
        assert all(replica.scheduler.trouble for replica in cluster.replicas.values())
        assert (client.jobs.connected_addresses, client.reconnections) == ([], before)
        for replica in cluster.replicas.values():
            replica.link.cut = False
        await asyncio.sleep(2)
        assert (set(client.ids), await cluster.stored()) == (set(IDS), {})
        assert client.reconnections > before


@virtual
async def test_a_wipe_is_announced_on_streams_that_never_broke():
    async with Cluster() as cluster:
        client = await cluster.connect()
        await client.put(job("lost", 5))
        before = client.reconnections
        cluster.kv.wipe()
        await until(lambda: client.reconnections > before, within=1)
        await client.put(*timers(1))
        await asyncio.sleep(10)
        assert sorted(client.ids) == sorted(IDS)


@virtual
async def test_a_replica_whose_watch_went_quiet_is_not_ready_and_then_starts_afresh():
    async with Cluster() as cluster:
        client = await cluster.connect()
        lagging = cluster.replicas[0]
        lagging.link.watching.clear()
        await client.put(*timers(0))
        await until(lambda: lagging.scheduler.trouble, within=3.1)
        await until(lambda: set(client.ids) == set(IDS), within=9)


@virtual
async def test_history_is_compacted_with_a_margin():
    async with Cluster() as cluster:
        await asyncio.sleep(70)
        a_while_ago = cluster.kv.revision
        await asyncio.sleep(29)
        assert 0 < cluster.kv.compacted <= a_while_ago
        await cluster.replicas[0].stop()
        await cluster.replicas[1].stop()
        await asyncio.sleep(22)
        assert cluster.kv.compacted >= a_while_ago


@virtual
async def test_a_full_etcd_is_named_and_its_sidecars_are_told_to_write_their_jobs_again():
    async with Cluster() as cluster:
        client = await cluster.connect()
        await client.put(*timers(20))
        cluster.kv.full = True
        with pytest.raises(SchedulerUnavailable, match="--quota-backend-bytes"):
            await client.put(job("refused"))
        assert "quota" in cluster.replicas[0].scheduler.trouble
        assert await cluster.stored() == {}
        assert cluster.replicas[0].metric("perdure_scheduler_etcd_full_total") > 0
        before, cluster.kv.full = client.reconnections, False
        await until(lambda: client.reconnections > before)
        await client.put(job("taken"))


@virtual
async def test_jobs_are_kept_if_history_filled_etcd_unless_it_fills_again_at_once():
    async with Cluster() as cluster:
        client, kv = await cluster.connect(), cluster.kv

        async def defragment():
            kv.full = False
            return True

        kv.defragment = defragment
        await client.put(job("w", 3600))
        for pause, jobs_left in ((0, 1), (40, 1), (5, 0)):
            await asyncio.sleep(pause)
            kv.full = True
            await until(lambda: not kv.full)
            assert len(await cluster.stored()) == jobs_left


@virtual
async def test_fences_do_not_pile_up():
    async with Cluster() as cluster:
        client = await cluster.connect()
        for _ in range(10):
            await client.put(job("a", 1000))
            for replica in cluster.replicas.values():
                cluster.network.reset(client.name, replica.name)
        await asyncio.sleep(1)
        assert (await cluster.kv.range(layout.FENCES)).entries == []


@pytest.mark.parametrize("seed", range(8))
@virtual
async def test_no_acknowledged_job_is_lost_under_random_faults(seed):
    async with Cluster(seed=seed) as cluster:
        rng, client, last = cluster.rng, await cluster.connect(), {}

        async def write():
            for number in range(150):
                new = job(f"key-{rng.randrange(20)}", rng.uniform(0, 8), execution=str(number))
                while last.get(new.key) is not new:
                    with suppress(SchedulerUnavailable):
                        await client.put(new)
                        last[new.key] = new
                await asyncio.sleep(rng.uniform(0, 0.4))

        async def delay_sometimes(_):
            await asyncio.sleep(rng.choice([0] * 30 + [3]))

        writing = cluster.spawn(write())
        while not writing.done():
            replica = cluster.replicas[number := rng.randrange(3)]
            replica.link.before_commit = delay_sometimes
            fault = rng.choice(["kill", "stop", "cut", "drop", "compact"])
            replica.link.cut = fault == "cut"
            if fault == "kill":
                replica.kill()
            elif fault == "stop":
                await replica.stop()
            elif fault == "drop":
                cluster.network.drop(client.name, replica.name)
            elif fault == "compact":
                await cluster.kv.compact()
            await asyncio.sleep(rng.uniform(0.1, 7))
            cluster.network.heal()
            replica.link.cut = False
            if fault in ("kill", "stop"):
                await cluster.start(number)
        await asyncio.sleep(30)
        fired = Counter(trigger.job for trigger in client.triggers)
        assert [new for new in last.values() if not fired[new]] == []
        assert await cluster.stored() == {}
