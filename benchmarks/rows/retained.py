"""What a week's retention and long sleeps leave in etcd, and whether alarms are still on time.

The store is filled by the sidecar's own runtime in this process, which decides as ever which
reminders to write to a real scheduler. Only gRPC and the worker are left out, each workflow being
one commit. A real sidecar then takes the store over, and has to fire the last alarms.
"""

import asyncio
import uuid
from dataclasses import replace
from functools import partial
from random import Random

import uvloop

from benchmarks import raw_app
from benchmarks.results import Check, Result
from benchmarks.rows.resting import DAY, WRITES_AT_ONCE, take_first_turn
from benchmarks.usage import peak_mib
from perdure.clock import SystemClock
from perdure.instants import after, seconds_between, to_timestamp
from perdure.metrics import Registry
from perdure.transport.grpc import GrpcTransport
from perdure.wire import taskhub_pb2 as pb
from perdure_scheduler.jobs import layout
from perdure_scheduler.kv.etcd import EtcdKeyValue
from perdure_scheduler.kv.protocol import pages
from perdure_sidecar.cluster.remote_jobs import RemoteJobs
from perdure_sidecar.core.policy import Policy
from perdure_sidecar.core.records import TERMINAL
from perdure_sidecar.runtime.engine import Engine
from perdure_sidecar.runtime.settings import Periods, Settings
from perdure_sidecar.stores.opening import open_store
from tests.support.cluster import Cluster
from tests.support.schedulers import ORDERS, until
from tests.support.waiting import TIMEOUT_SECONDS

PROBES = 20
"""This many more of each kind come due during the run. They begin as distant alarms too."""
FINISH = {"id": 1, "completeWorkflow": {"workflowStatus": pb.ORCHESTRATION_STATUS_COMPLETED}}

_clock = SystemClock()


def retained(bench):
    """etcd under a week's retention and long sleeps"""
    cluster = bench.enter_context(Cluster(bench.directory()))
    return uvloop.run(_measure(cluster, bench.scaled(100_000), max(3, 60 * min(1, bench.scale))))


async def _measure(cluster, count, sweep_interval):
    etcd, counts = EtcdKeyValue(cluster.etcd.endpoints, deadline=TIMEOUT_SECONDS), []

    async def count_jobs():
        while True:
            counts.append(sum([len(page.entries) async for page in pages(etcd, layout.JOBS)]))
            await asyncio.sleep(sweep_interval / 30)

    async with asyncio.TaskGroup() as tasks:
        counting = tasks.create_task(count_jobs())
        timers, expiries = await _fill(cluster, count, sweep_interval)
        sidecar = cluster.sidecar(fast_path=True, periods={"sweep_interval": f"{sweep_interval}s"})
        await asyncio.to_thread(sidecar.start)
        async with asyncio.timeout(TIMEOUT_SECONDS + 4 * sweep_interval):
            late_timer, late_purge = await _lateness(sidecar, timers, expiries)
        counting.cancel()
    await etcd.close()
    figures = {
        "most jobs in etcd": max(counts),
        "latest timer, s": late_timer,
        "latest purge, s": late_purge,
        "scheduler peak MiB": peak_mib(cluster.schedulers[0].pid),
    }
    return Result(
        {f"{count:,} finished and {count:,} asleep": figures},
        [
            Check("Most jobs in etcd", [max(counts)], "under", 1000),
            Check("Seconds by which a timer was late", [late_timer], "under", 1),
            Check("Seconds by which a purge was late", [late_purge], "under", 1),
        ],
    )


async def _fill(cluster, count, sweep_interval):
    """Returns when each probe's timer and each probe's retention is due, by instance id."""
    settings = Settings(
        Policy(ORDERS.app_id, retention=dict.fromkeys(TERMINAL, 7 * DAY)),
        periods=Periods(sweep_interval=sweep_interval),
    )
    store = await open_store(
        "state.postgresql",
        {"connectionstring": cluster.postgres.connection_string},
        version="v2",
        data_dir=cluster.directory,
        namespace=ORDERS.namespace,
        app_id=ORDERS.app_id,
    )
    transport = GrpcTransport()
    jobs = RemoteJobs(ORDERS, [each.address for each in cluster.schedulers], transport, Random())
    parts = {"clock": _clock, "rng": Random(), "registry": Registry(), "blob_stores": None}
    engine = Engine(settings, store=store, jobs=jobs, **parts)

    async def commit(action):
        instance_id = str(uuid.uuid4())
        decide = partial(take_first_turn, action=action)
        await engine._cache.change(instance_id, decide, expects_absent=True)
        return instance_id

    async def commit_probes(action):
        ids = [await commit(action) for _ in range(PROBES)]
        return {each: (await store.load(each, ())).summary.due_at for each in ids}

    try:
        await engine.start()
        await until(lambda: jobs.connected_addresses)
        for first in range(0, count, WRITES_AT_ONCE // 2):
            numbers = range(first, min(count, first + WRITES_AT_ONCE // 2))
            naps = [_sleep(DAY + 30 * DAY * number / count) for number in numbers]
            await asyncio.gather(*map(commit, naps + [FINISH] * len(naps)))
        soon = 2.5 * sweep_interval
        policy = replace(settings.policy, retention=dict.fromkeys(TERMINAL, soon))
        engine.reconfigure(replace(settings, policy=policy))
        probes = await commit_probes(_sleep(soon)), await commit_probes(FINISH)
        if (stored := sum((await store.counts()).values())) != 2 * (count + PROBES):
            raise RuntimeError(f"The store holds {stored} workflows.")
        return probes
    finally:
        await engine.close()
        await transport.close()
        await store.close()


def _sleep(seconds):
    return {"id": 1, "createTimer": {"fireAt": to_timestamp(after(_clock.now(), seconds))}}


async def _lateness(sidecar, timers, expiries):
    """The most seconds by which a timer's workflow ended late, and by which a purge came late."""

    async def wakes(instance_id, due):
        await asyncio.sleep(seconds_between(_clock.now(), due) - 1)
        if not await worker.completes(instance_id):
            raise RuntimeError("A workflow did not complete after its timer.")
        return _since(due)

    async def goes(instance_id, due):
        await asyncio.sleep(seconds_between(_clock.now(), due) - 1)
        request = pb.GetInstanceRequest(instanceId=instance_id)
        while pb.GetInstanceResponse.FromString(await worker.call("GetInstance", request)).exists:  # noqa: ASYNC110
            await asyncio.sleep(0.1)
        return _since(due)

    async with raw_app.worker(sidecar) as worker:
        woken = asyncio.gather(*(wakes(*each) for each in timers.items()))
        gone = asyncio.gather(*(goes(*each) for each in expiries.items()))
        return max(await woken), max(await gone)


def _since(due):
    if (late := seconds_between(due, _clock.now())) < 0:
        raise RuntimeError("An alarm fired early.")
    return late
