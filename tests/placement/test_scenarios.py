"""What placement promises, with the default periods, on a virtual clock."""

import asyncio

import pytest

from perdure.placement import ALL_SHARDS, SHARD_COUNT, Table
from perdure.placement_wire import ATTEND, LEAVE, encode_table
from perdure.transport import SCHEDULER, Handlers, Identity, Refused
from perdure.wire import placement_pb2 as pb
from perdure_scheduler.kv.protocol import Delete, Put, Transaction, get
from perdure_scheduler.placement import records
from tests.support.placement_cluster import ORDERS, Cluster, now, settled, until, virtual


def counts(sidecars):
    return sorted(len(sidecar.shards) for sidecar in sidecars)


def shards(sidecars):
    return [sidecar.shards for sidecar in sidecars]


def events(sidecars):
    return [event for sidecar in sidecars for event in sidecar.events]


async def uneven_history(cluster):
    """Three sidecars whose shards are not the ones that a fresh start would give them."""
    sidecars = await cluster.start("c")
    for name in "ab":
        sidecars.append(cluster.add(name))
        await until(lambda: settled(sidecars), 1)
    for sidecar in sidecars:
        sidecar.events.clear()
    return sidecars


# ---- Joining and leaving


@virtual
async def test_a_first_sidecar_waits_only_on_a_new_etcd():
    async with Cluster() as cluster:
        first = cluster.add("a")
        assert await until(lambda: first.active, 8) >= 7
        cluster.leader.kill()
        await until(lambda: cluster.leader, 3)
        other = cluster.add("b", app=Identity("shop", "billing"), store="other")
        await until(lambda: other.active, 0.1)
        assert first.shards == other.shards == ALL_SHARDS
        assert other.events == ["prepare", "activate"]


@virtual
async def test_a_steady_cluster_writes_nothing_and_counts_its_sidecars():
    async with Cluster() as cluster:
        sidecars = await cluster.start("abc")
        await asyncio.sleep(1)
        revision = cluster.kv.revision
        await asyncio.sleep(30)
        assert (cluster.kv.revision, events(sidecars)) == (revision, [])
        assert counts(sidecars) == [85, 85, 86]
        assert cluster.leader.metric("dapr_scheduler_placement_table_changes_total") == 1
        sidecars[0].kill()
        await asyncio.sleep(2)
        for scheduler in cluster.schedulers:
            assert scheduler.service.ready
            assert scheduler.metric("dapr_scheduler_sidecars_connected") == 2
            leads = scheduler is cluster.leader
            assert scheduler.metric("dapr_scheduler_placement_leader") == leads


@virtual
async def test_shards_follow_workers_and_outlast_them_by_ten_seconds():
    async with Cluster() as cluster:
        a, b, c = sidecars = await cluster.start("abc")
        a.membership.report_workers(True)
        b.membership.report_workers(True)
        await until(lambda: counts(sidecars) == [0, 128, 128] and not c.shards, 0.2)
        a.membership.report_workers(False)
        assert await until(lambda: b.shards == ALL_SHARDS, 11) >= 10
        b.membership.report_workers(False)
        assert await until(lambda: counts(sidecars) == [85, 85, 86], 11) >= 10


@virtual
async def test_a_graceful_stop_hands_over_at_once():
    async with Cluster() as cluster:
        a, b = await cluster.start("ab")
        a.membership.report_workers(True)
        a.membership.drain()
        await until(lambda: settled([a, b]) and b.shards == ALL_SHARDS, 0.2)
        next(s for s in cluster.schedulers if s is not cluster.leader).kill(silently=True)
        start = now()
        await a.membership.leave()
        await until(lambda: settled([b]), 0.2)
        assert now() - start < 0.2
        b.membership.drain()
        await until(lambda: b.active.owners == (None,) * SHARD_COUNT, 0.2)
        await b.membership.leave()
        await asyncio.sleep(10)
        assert "lost" not in events([a, b])
        assert await get(cluster.kv, records.key_of(ORDERS)) is None
        (c,) = await cluster.start("c")
        assert c.active.version > b.active.version + 1


@virtual
async def test_leaving_is_bounded_when_no_scheduler_answers():
    async with Cluster() as cluster:
        (a,) = await cluster.start("a")
        cluster.network.isolate("a")
        async with asyncio.timeout(1.1):
            await a.membership.leave()
        assert not a.membership.holds_lease


# ---- A sidecar fails


@pytest.mark.parametrize("silently", [False, True])
@pytest.mark.parametrize(("with_leader", "within"), [(False, 5.5), (True, 8)])
@virtual
async def test_a_killed_sidecars_shards_move_when_its_lease_lapses(silently, with_leader, within):
    async with Cluster() as cluster:
        a, *others = await cluster.start("abc")
        before = shards(others)
        a.kill(silently)
        if with_leader:
            cluster.leader.kill(silently)
        assert await until(lambda: settled(others), within) >= 4.5
        assert all(old < new for old, new in zip(before, shards(others), strict=True))
        assert "lost" not in events(others)


@virtual
async def test_a_sidecar_that_was_cut_off_gets_its_lease_back_only_when_that_is_safe():
    async with Cluster() as cluster:
        a, b = await cluster.start("ab")
        cluster.network.isolate("a")
        await until(lambda: a.lost, 4.6)
        assert settled([b]) is False
        await until(lambda: settled([b]), 1.5)
        b.may_prepare.clear()  # So b goes on driving the shards that a is about to get back.
        cluster.network.heal()
        await until(lambda: "prepare" in a.events, 1)
        await asyncio.sleep(2)
        assert a.lost
        b.may_prepare.set()
        await until(lambda: settled([a, b]), 0.2)
        assert a.events == ["lost", "prepare", "restored", "activate"]


@virtual
async def test_a_member_that_does_not_acknowledge_loses_its_lease_and_rejoins():
    async with Cluster() as cluster:
        a, b = await cluster.start("ab")
        a.may_prepare.clear()
        c = cluster.add("c")
        assert await until(lambda: c.active, 9) > 7
        await until(lambda: settled([b, c]), 0.1)
        table = c.active
        await asyncio.sleep(20)
        assert (a.lost, c.prepared) == (True, table)
        a.may_prepare.set()
        await until(lambda: settled([a, b, c]), 1)


@virtual
async def test_a_prepare_that_fails_is_tried_again():
    async with Cluster() as cluster:
        (a,) = await cluster.start("a")

        async def fail_once(_table):
            del a.prepare
            raise OSError("the store is down")

        a.prepare = fail_once
        b = cluster.add("b")
        await until(lambda: settled([a, b]), 1)
        assert "prepare" not in vars(a)


# ---- Schedulers and etcd fail

LEADER_FAULTS = {
    "killed": lambda leader: leader.kill(),
    "powered off": lambda leader: leader.kill(silently=True),
    "cut from etcd": lambda leader: setattr(leader.etcd, "cut", True),
    "stopped": lambda leader: leader.task.cancel(),
}


@pytest.mark.parametrize("fault", LEADER_FAULTS)
@pytest.mark.parametrize("phase", [0, 0.2, 0.4])
@virtual
async def test_sidecars_notice_nothing_of_a_fail_over(fault, phase):
    async with Cluster() as cluster:
        sidecars = await uneven_history(cluster)
        await asyncio.sleep(phase)
        leader = cluster.leader
        LEADER_FAULTS[fault](leader)
        await until(lambda: cluster.leader not in (None, leader), 0.4 if fault == "stopped" else 3)
        await asyncio.sleep(10)
        assert events(sidecars) == []
        assert leader.service.ready is False or fault != "cut from etcd"
        sidecars.append(cluster.add("d"))
        await until(lambda: settled(sidecars), 0.2)


@pytest.mark.parametrize("outage", ["refused", "dropped", "etcd", "network"])
@pytest.mark.parametrize("wiped", [False, True])
@virtual
async def test_an_outage_moves_no_shard_though_one_sidecar_is_slow_to_return(outage, wiped):
    async with Cluster() as cluster:
        sidecars = await uneven_history(cluster)
        before, incarnation = shards(sidecars), sidecars[0].active.incarnation
        for scheduler in cluster.schedulers:
            if outage == "network":
                cluster.network.isolate(scheduler.name)
            elif outage == "etcd":
                scheduler.etcd.cut = True
            else:
                scheduler.kill(silently=outage == "dropped")
        await asyncio.sleep(20)
        assert (events(sidecars), shards(sidecars)) == (["lost"] * 3, before)

        if wiped:
            cluster.kv.wipe()
        cluster.network.heal()
        cluster.network.isolate("a")
        for scheduler in cluster.schedulers:
            scheduler.etcd.cut = False
            if not scheduler.host.up:
                cluster.restart(scheduler)
        await asyncio.sleep(6)
        cluster.network.heal()
        await until(lambda: settled(sidecars), 4)
        await asyncio.sleep(10)
        assert shards(sidecars) == before
        assert all(sidecar.events.count("activate") <= 1 for sidecar in sidecars)
        assert (sidecars[0].active.incarnation != incarnation) == wiped


@pytest.mark.parametrize("leases_survive", [False, True])
@virtual
async def test_a_wipe_keeps_owners_and_contact_and_makes_a_newcomer_wait(leases_survive):
    async with Cluster() as cluster:
        sidecars = await uneven_history(cluster)
        before = shards(sidecars)
        if leases_survive:
            keys = [entry.key for entry in (await cluster.kv.range(b"perdure/")).entries]
            await cluster.kv.commit(Transaction([], list(map(Delete, keys))))
        else:
            cluster.kv.wipe()
        await asyncio.sleep(1)
        d = cluster.add("d")
        assert await until(lambda: settled([*sidecars, d]), 7) >= 5.9
        assert all(new < old for old, new in zip(before, shards(sidecars), strict=True))
        assert "lost" not in events(sidecars)


@virtual
async def test_an_etcd_restored_from_a_backup_does_not_take_tables_back():
    async with Cluster() as cluster:
        await cluster.start("z")
        await asyncio.sleep(1)
        backup = (await cluster.kv.range(b"perdure/")).entries
        sidecars = cluster.sidecars
        for name in "ab":
            cluster.add(name)
            await until(lambda: settled(sidecars), 1)
        before, version = shards(sidecars), sidecars[0].active.version
        cluster.kv.wipe()
        puts = [Put(key, value) for key, value, _ in backup if key != records.LEADER_KEY]
        await cluster.kv.commit(Transaction([], puts))
        await until(lambda: settled(sidecars) and sidecars[0].active.version > version, 10)
        assert shards(sidecars) == before


@pytest.mark.parametrize("stale", ["version", "incarnation"])
@virtual
async def test_what_a_former_leader_sends_late_is_ignored(stale):
    async def frozen(stream, _caller):
        await stream.send(pb.FromScheduler(invitation=True).SerializeToString())
        await stream.receive()
        beat = pb.Heartbeat.FromString(await stream.receive())
        table = Table(a.active.incarnation, 1, (a.member,), (a.member,) * SHARD_COUNT)
        update = pb.Update(sent_at=beat.sent_at, lease=5, table=encode_table(table), active=True)
        if stale == "incarnation":
            update.table.incarnation = "before the wipe"
            update.sent_at -= 5
        await stream.send(pb.FromScheduler(update=update).SerializeToString())
        sent.set()

    async with Cluster(schedulers=1) as cluster:
        cluster.addresses.insert(0, "former:1")
        a, b = await cluster.start("ab")
        handlers, sent = Handlers(), asyncio.Event()
        handlers.add_stream(ATTEND, frozen)
        await cluster.network.host("former", SCHEDULER).serve(":1", handlers)
        await sent.wait()
        await asyncio.sleep(5)
        assert events([a, b]) == []


def record_at_version(version):
    table = Table("incarnation", version, (), (None,) * SHARD_COUNT)
    return records.encode(records.Record(ORDERS, "one", table, ()))


@pytest.mark.parametrize(
    ("value", "advice"),
    [
        (pb.StoredApp(format=2).SerializeToString(), "Upgrade it"),
        (b"\xff", "is damaged"),
        (record_at_version(2**64 - 1), "is damaged"),
    ],
    ids=["newer format", "damaged", "version out of range"],
)
@virtual
async def test_an_unreadable_record_is_kept_and_holds_up_only_its_app(value, advice, caplog):
    async with Cluster(schedulers=1) as cluster:
        key, service = records.key_of(ORDERS), cluster.schedulers[0].service
        await cluster.kv.commit(Transaction([], [Put(key, value)]))
        a, other = cluster.add("a"), cluster.add("b", app=Identity("shop", "billing"))
        await asyncio.sleep(20)
        assert (service.ready, other.shards) == (True, ALL_SHARDS)
        assert (a.events, (await get(cluster.kv, key)).value) == ([], value)
        assert advice in caplog.text
        (waiting,) = (each for each in caplog.records if "no placement lease" in each.msg)
        assert advice in waiting.schedulers["scheduler-0:1"]
        with pytest.raises(Refused, match=advice):
            await other.membership.look_up(ORDERS.app_id)

        await cluster.kv.commit(Transaction([], [Delete(key)]))
        await until(lambda: a.active, 8)
        assert "lost" not in other.events


@virtual
async def test_a_damaged_settled_key_holds_up_nothing():
    async with Cluster(schedulers=1) as cluster:
        await cluster.kv.commit(Transaction([], [Put(records.SETTLED_KEY, b"\xff")]))
        await cluster.start("a")
        assert (await get(cluster.kv, records.SETTLED_KEY)).value == b"\xff"


# ---- Refusals


@pytest.mark.parametrize("fault", [None, "fail-over", "wipe"])
@virtual
async def test_a_newcomer_on_another_store_is_refused(fault):
    async with Cluster() as cluster:
        (a,) = await cluster.start("a")
        if fault:
            # The newcomer is the first to reach the next leader.
            cluster.network.isolate("a")
            cluster.leader.kill()
            asyncio.get_running_loop().call_later(5, cluster.network.heal)
        if fault == "wipe":
            cluster.kv.wipe()
        b = cluster.add("b", store="other")
        await until(lambda: b.refusal, 12)
        assert b.refusal.startswith("The sidecar at b:2 uses a different state store")
        assert "a:2" in b.refusal
        assert "must share one state store" in b.refusal
        await until(lambda: settled([a]), 1)
        assert b.events == []


@virtual
async def test_an_only_sidecar_may_come_back_on_a_new_store():
    async with Cluster() as cluster:
        (a,) = await cluster.start("a")
        a.kill()
        again = cluster.add("a", store="new")
        assert await until(lambda: settled([again]), 6) >= 4.5


@virtual
async def test_the_app_comes_from_the_certificate():
    async with Cluster() as cluster:
        (a,) = await cluster.start("a")
        b = cluster.add("b", certificate=Identity("shop", "billing"))
        await until(lambda: b.refusal, 1)
        assert "is shop/orders, but its certificate is that of shop/billing" in b.refusal
        leave = pb.Leave(namespace="shop", app_id="orders", member_id=a.member.id)
        host = cluster.network.host("c", Identity("shop", "billing"))
        with pytest.raises(Refused, match="certificate"):
            await host.call(
                f"{cluster.leader.name}:1",
                LEAVE,
                leave.SerializeToString(),
                expect=SCHEDULER,
                timeout=1,
            )
        await asyncio.sleep(1)
        assert a.events == []


@pytest.mark.parametrize("bad", ["bytes", "table", "address"])
@virtual
async def test_a_malformed_hello_hurts_nobody_else(bad):
    async with Cluster(schedulers=1) as cluster:
        (a,) = await cluster.start("a")
        member = pb.Member(id="b", address="b" * 400 if bad == "address" else "b:2")
        table = pb.Table(owners=[9] * SHARD_COUNT)
        hello = pb.Hello(namespace="shop", app_id="orders", member=member, store="one", table=table)
        host = cluster.network.host("b", ORDERS)
        async with host.stream(cluster.addresses[0], ATTEND, expect=SCHEDULER) as stream:
            await stream.receive()
            await stream.send(b"\xff" if bad == "bytes" else hello.SerializeToString())
            try:
                reason = pb.FromScheduler.FromString(await stream.receive()).refusal
            except Refused as refusal:
                reason = str(refusal)
        assert {"bytes": "same version", "table": "malformed", "address": "300"}[bad] in reason
        await asyncio.sleep(6)
        assert a.events == []


@virtual
async def test_more_apps_than_one_transaction_holds():
    async with Cluster(schedulers=1) as cluster:
        cluster.check = lambda: None
        await asyncio.sleep(6.5)
        sidecars = [cluster.add(f"h{n}", app=Identity("a/b", f"app/{n}")) for n in range(140)]
        await until(lambda: all(sidecar.shards == ALL_SHARDS for sidecar in sidecars), 1.5)
