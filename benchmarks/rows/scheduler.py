"""One scheduler on one etcd member, reached through the sidecar's own client."""

import asyncio
import base64
import time
import uuid
from contextlib import asynccontextmanager
from random import Random
from statistics import median

import aiohttp
import uvloop

from benchmarks.pacing import paced
from benchmarks.results import Check, Result, medians, percentile
from benchmarks.usage import own_cpu_seconds, peak_mib
from perdure.clock import SystemClock
from perdure.instants import after, seconds_between
from perdure.jobs import Job, JobKey
from perdure.placement import ALL_SHARDS
from perdure.transport.grpc import GrpcTransport
from perdure_scheduler.jobs import layout
from perdure_sidecar.cluster.remote_jobs import RemoteJobs
from tests.support.cluster import SchedulerProcess
from tests.support.schedulers import ORDERS, until
from tests.support.servers import Etcd

WRITERS, JOBS_A_WRITE = 100, 10
TIMERS_A_SECOND, TIMER_SECONDS = 500, 4
MONTH = 30 * 86_400
DEADLINE = 900


def reminders(bench):
    """One-shot reminders through the scheduler"""

    async def measure(client):
        await client.burst(bench.scaled(2000))
        bursts = [await client.burst(bench.scaled(15_000)) for _ in range(bench.rounds)]
        timers = [await client.timers(TIMER_SECONDS * bench.scale) for _ in range(bench.rounds)]
        rates = [burst["a second"] for burst in bursts]
        lateness = [each["p99 ms late"] for each in timers]
        return Result(
            {"Due at once": medians(bursts), f"{TIMERS_A_SECOND} timers a second": medians(timers)},
            [
                Check("Created, fired and acknowledged a second", rates, "at least", 5000),
                Check(f"p99 ms late at {TIMERS_A_SECOND} a second", lateness, "at most", 100),
            ],
        )

    return _run(bench, measure)


def stored(bench):
    """The scheduler's memory, full of reminders"""

    async def measure(client):
        count, began = bench.scaled(1_000_000), time.perf_counter()
        await client.create(count, delay=MONTH)
        await until(lambda: client.held() == count)
        memory = peak_mib(client.scheduler.pid)
        figures = {
            "scheduler peak MiB": memory,
            "etcd peak MiB": peak_mib(client.etcd.pid),
            "seconds to store": time.perf_counter() - began,
        }
        check = Check(f"Scheduler's peak MiB with {count:,}", [memory], "under", 1024)
        return Result({f"{count:,} stored": figures}, [check])

    return _run(bench, measure)


def _run(bench, measure):
    etcd = bench.enter_context(Etcd(bench.directory()))
    scheduler = bench.enter_context(SchedulerProcess(bench.directory(), etcd.endpoints))

    async def main():
        async with asyncio.timeout(DEADLINE), _connected(scheduler, etcd) as client:
            return await measure(client)

    return uvloop.run(main())


@asynccontextmanager
async def _connected(scheduler, etcd):
    transport = GrpcTransport()
    jobs = RemoteJobs(ORDERS, [scheduler.address], transport, Random())
    jobs.serve(ALL_SHARDS)
    client = _Client(jobs, scheduler, etcd)
    try:
        async with asyncio.TaskGroup() as tasks:
            running = tasks.create_task(jobs.run(client))
            await until(lambda: jobs.connected_addresses)
            yield client
            running.cancel()
    finally:
        await transport.close()


class _Client:
    def __init__(self, jobs, scheduler, etcd):
        self.scheduler, self.etcd = scheduler, etcd
        self._jobs, self._clock = jobs, SystemClock()
        self._lateness = {}

    def triggered(self, trigger):
        late = seconds_between(trigger.job.due_at, self._clock.now())
        self._lateness.setdefault(trigger.job.key, late * 1000)
        trigger.answer(True)

    def reconnected(self):
        """A reminder that this lost would never fire, and so fail the row."""

    def held(self):
        lines = self.scheduler.metrics().splitlines()
        return sum(float(x.split()[-1]) for x in lines if x.startswith("perdure_scheduler_jobs"))

    async def create(self, count, delay):
        firsts = iter(range(0, count, JOBS_A_WRITE))

        async def writer():
            for first in firsts:
                await self._write(min(JOBS_A_WRITE, count - first), delay)

        await asyncio.gather(*(writer() for _ in range(WRITERS)))

    async def burst(self, count):
        pids = {"scheduler": self.scheduler.pid, "etcd": self.etcd.pid}
        used, began = {name: own_cpu_seconds(pid) for name, pid in pids.items()}, time.monotonic()
        await self.create(count, delay=0)
        await self._finished(count)
        return {"a second": count / (time.monotonic() - began)} | {
            f"{name} CPU µs each": (own_cpu_seconds(pid) - used[name]) / count * 1e6
            for name, pid in pids.items()
        }

    async def timers(self, seconds):
        """Each is set a second ahead, so that creating, firing and deleting overlap."""
        async with asyncio.TaskGroup() as tasks:
            pace = paced(TIMERS_A_SECOND, seconds)
            writes = [tasks.create_task(self._write(1, delay=1)) async for _ in pace]
        lateness = await self._finished(len(writes))
        return {"median ms late": median(lateness), "p99 ms late": percentile(lateness, 99)}

    async def _write(self, count, delay):
        due_at = after(self._clock.now(), delay)
        keys = (JobKey(str(uuid.uuid4()), "timer") for _ in range(count))
        await self._jobs.write([Job(key, str(uuid.uuid4()), due_at, None, 1) for key in keys], [])

    async def _finished(self, count):
        """Waits until all have fired and are gone from etcd, and returns how late each was."""
        await until(lambda: len(self._lateness) >= count)
        bounds = {"key": layout.JOBS, "range_end": layout.JOBS + b"\xff"}
        query = {name: base64.b64encode(key).decode() for name, key in bounds.items()}
        url = f"http://{self.etcd.endpoints[0]}/v3/kv/range"
        async with aiohttp.ClientSession(raise_for_status=True) as session:
            while "kvs" in await (await session.post(url, json=query | {"limit": 1})).json():  # noqa: ASYNC110
                await asyncio.sleep(0.02)
        lateness, self._lateness = self._lateness, {}
        return list(lateness.values())
