"""The etcd adapter, and the job service on it, while a real etcd misbehaves."""

import asyncio
import re
import subprocess
from contextlib import aclosing, suppress

import pytest

from perdure.jobs import SchedulerUnavailable
from perdure_scheduler.kv.etcd import EtcdKeyValue, EtcdUser
from perdure_scheduler.kv.etcd_tls import EtcdTlsFiles
from perdure_scheduler.kv.protocol import (
    HistoryLost,
    Put,
    StorageFull,
    Transaction,
    Unavailable,
    get,
)
from perdure_scheduler.settings import SchedulerSettings
from tests.support.proxy import Proxy
from tests.support.schedulers import Cluster, job, until
from tests.support.server_certificates import Certificates
from tests.support.server_install import program
from tests.support.servers import Etcd

MIB = 1024 * 1024


@pytest.fixture
async def connect():
    opened = []

    def connect(*endpoints, **options):
        opened.append(EtcdKeyValue(endpoints, **options))
        return opened[-1]

    yield connect
    for kv in opened:
        await kv.close()


async def retry(call, *args):
    """Repeats it, as callers do: a busy machine can miss any one deadline."""
    async with asyncio.timeout(60):
        while True:
            with suppress(Unavailable, SchedulerUnavailable):
                return await call(*args)
            await asyncio.sleep(0.05)


async def put(kv, value):
    return (await retry(kv.commit, Transaction([], [Put(b"key", value)]))).revision


async def see(watch, value):
    while (await anext(watch))[-1].value != value:
        pass


async def test_calls_and_watches_leave_a_member_that_froze_or_died(tmp_path, connect):
    with Etcd(tmp_path, members=3) as etcd:
        kv = connect(*etcd.endpoints)
        lease = await retry(kv.grant, 600)
        async with aclosing(kv.watch(b"key", await put(kv, b"start"))) as watch:
            await put(kv, b"all three")
            await see(watch, b"all three")
            etcd.members[0].freeze()
            await put(kv, b"one frozen")
            await see(watch, b"one frozen")
        etcd.members[0].thaw()
        etcd.members[1].kill()
        kv = connect(*etcd.endpoints[1:])
        await put(kv, b"one dead")
        await retry(kv.keep_alive, lease)

        # The member that is left stays up and answers pings, but it can hear of no change.
        async with aclosing(kv.watch(b"key", await put(kv, b"last"))) as watch:
            await put(kv, b"seen")
            await see(watch, b"seen")
            etcd.members[0].kill()
            with pytest.raises(Unavailable):
                await see(watch, b"never written")


async def test_a_watch_is_quiet_when_idle_and_moves_on_from_a_silent_link(tmp_path, connect):
    with Etcd(tmp_path) as etcd, Proxy(etcd.members[0].port) as proxy:
        writer, kv = connect(*etcd.endpoints), connect(proxy.address, *etcd.endpoints, deadline=1)
        async with aclosing(kv.watch(b"key", await put(writer, b"start"))) as watch:
            coming = asyncio.create_task(anext(watch))
            done, _ = await asyncio.wait([coming], timeout=3.5)
            assert not done
            proxy.partition()
            await put(writer, b"unheard")
            assert (await coming)[0].value == b"unheard"


async def test_a_watch_reports_a_wipe(tmp_path, connect):
    with Etcd(tmp_path) as etcd:
        kv = connect(*etcd.endpoints)
        revision = await put(kv, b"before")
        await asyncio.to_thread(etcd.wipe)
        with pytest.raises(HistoryLost, match="wiped"):
            await retry(lambda: anext(kv.watch(b"key", revision)))


async def test_tls_needs_the_client_certificate(tmp_path, connect):
    with Etcd(tmp_path, tls=True) as etcd:
        ca, cert, key = etcd.tls.ca, etcd.tls.client_cert, etcd.tls.client_key
        kv = connect(*etcd.endpoints, tls=EtcdTlsFiles(ca, cert, key))
        await put(kv, b"private")
        for tls in (None, EtcdTlsFiles(ca, None, None)):
            with pytest.raises(Unavailable):
                await get(connect(*etcd.endpoints, tls=tls), b"key")
        assert (await retry(get, kv, b"key")).value == b"private"


async def test_renewed_certificate_files_are_picked_up(tmp_path, connect, caplog):
    untrusted = Certificates.create(tmp_path / "untrusted")
    cert, key = untrusted.client_cert, untrusted.client_key
    with Etcd(tmp_path, tls=True) as etcd:
        kv = connect(*etcd.endpoints, tls=EtcdTlsFiles(etcd.tls.ca, cert, key))
        cert.write_text("half of a renewal")
        with pytest.raises(Unavailable):
            await get(kv, b"key")
        assert "keeping the previous certificates" in caplog.text

        cert.write_bytes(etcd.tls.client_cert.read_bytes())
        key.write_bytes(etcd.tls.client_key.read_bytes())
        await retry(put, kv, b"renewed")
        assert (await get(kv, b"key")).value == b"renewed"


def demand_a_password(etcd):
    etcdctl = [program("etcd", "etcdctl"), f"--endpoints={etcd.endpoints[0]}"]
    for command in ("user add root:s3cret", "user grant-role root root", "auth enable"):
        subprocess.run([*etcdctl, *command.split()], check=True, capture_output=True)


async def test_a_user_signs_in_when_etcd_begins_to_ask_and_after_it_restarts(tmp_path, connect):
    with Etcd(tmp_path, bcrypt_cost=4) as etcd:
        kv = connect(*etcd.endpoints, user=EtcdUser("root", "s3cret"), deadline=30)
        await put(kv, b"open to all")
        demand_a_password(etcd)
        await kv.commit(Transaction([], [Put(b"key", b"at the first attempt")]))
        for user, remedy in ((None, "--etcd-client-username"), (EtcdUser("root", "x"), "Correct")):
            with pytest.raises(Unavailable, match=remedy):
                await get(connect(*etcd.endpoints, user=user, deadline=30), b"key")

        etcd.kill()
        await asyncio.to_thread(etcd.start)
        async with Cluster(1, kvs=[kv]) as cluster:
            client = await cluster.connect()
            await retry(client.put, job("a"))
            await until(lambda: client.ids)
        await kv.compact(await put(kv, b"last"))
        assert await kv.defragment()
        assert await kv.delete_all(b"key") == 1
        assert (await kv.space()).in_use > 0


async def test_a_replica_that_etcd_compacted_past_reloads_and_fires_its_timers(tmp_path, connect):
    # The lease outlasts the partition, so that no peer can fire these timers in its place.
    settings = SchedulerSettings(lease_ttl=300, watch_timeout=300, heartbeat_interval=0.3)
    with Etcd(tmp_path) as etcd, Proxy(etcd.members[0].port) as proxy:
        kvs = [connect(*etcd.endpoints), connect(proxy.address)]
        async with Cluster(2, kvs=kvs, settings=settings) as cluster:
            cut_off, client = cluster.replicas[1].scheduler, await cluster.connect()
            proxy.partition()
            await until(lambda: cut_off.trouble)
            proxy.cut()
            ids = {f"order-{n}" for n in range(100)}
            await retry(client.put, *(job(instance_id, 0.1) for instance_id in ids))
            await retry(kvs[0].compact, await put(kvs[0], b""))
            await until(lambda: client.ids)
            assert set(client.ids) < ids
            assert cut_off.trouble
            proxy.heal()
            await until(lambda: set(client.ids) == ids and not cut_off.trouble)


async def test_churn_of_several_times_the_quota_never_fills_etcd(tmp_path, connect, caplog):
    settings = SchedulerSettings(compact_interval=0.1, history_kept=0.2)
    with Etcd(tmp_path, quota_backend_bytes=16 * MIB) as etcd:
        async with Cluster(1, kvs=[connect(*etcd.endpoints)], settings=settings) as cluster:
            client = await cluster.connect()
            for lap in range(40):
                jobs = [job(f"{lap}-{n}", execution="x" * 16_384) for n in range(64)]
                await retry(client.put, *jobs)
                if lap % 2:
                    await compacted(cluster.kv, await put(cluster.kv, b""))
            await until(lambda: len(set(client.ids)) == 40 * 64)
        metrics = etcd.members[0]._get("/metrics").decode()
    size = re.search(r"^etcd_mvcc_db_total_size_in_bytes (\S+)", metrics, re.MULTILINE)
    assert float(size[1]) < 16 * MIB
    assert "quota" not in caplog.text


async def compacted(kv, revision):
    """Paces the churn by the scheduler's compaction, however fast or slow the machine is."""
    with suppress(HistoryLost):
        async with asyncio.timeout(60):
            while True:
                await retry(lambda: kv.range(b"key", revision=revision))
                await asyncio.sleep(0.05)


async def test_an_etcd_that_filled_with_history_is_defragmented(tmp_path, connect, caplog):
    with Etcd(tmp_path, quota_backend_bytes=4 * MIB) as etcd:
        kv = connect(*etcd.endpoints, deadline=30)

        async def fill():
            while True:
                await kv.commit(Transaction([], [Put(b"key", bytes(MIB // 8))]))

        with pytest.raises(StorageFull):
            await fill()
        async with Cluster(1, kvs=[kv], settings=SchedulerSettings(compact_interval=1)) as cluster:
            client = await cluster.connect()
            await retry(client.put, job("a"))
            await until(lambda: client.ids)
    assert "compacted and defragmented" in caplog.text
