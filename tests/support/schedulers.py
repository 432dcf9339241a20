"""Scheduler replicas and their clients in one process, on a virtual clock or on real etcd."""

import asyncio
import functools
from contextlib import aclosing
from random import Random

import async_solipsism

from perdure.instants import SECOND, after
from perdure.jobs import Job, JobKey
from perdure.metrics import Registry
from perdure.placement import ALL_SHARDS
from perdure.tasks import supervise
from perdure.transport import SCHEDULER, Identity
from perdure_scheduler.jobs import layout
from perdure_scheduler.kv.memory import MemoryKeyValue
from perdure_scheduler.kv.protocol import Unavailable, pages
from perdure_scheduler.scheduler import Scheduler
from perdure_sidecar.cluster.remote_jobs import RemoteJobs
from tests.support.memory_transport import Network

ORDERS = Identity("default", "orders")


def virtual(test):
    """Runs an async test on a virtual clock."""

    @functools.wraps(test)
    def run(*args, **kwargs):
        with asyncio.Runner(loop_factory=async_solipsism.EventLoop) as runner:
            runner.run(test(*args, **kwargs))

    return run


async def until(condition, within=60):
    async with asyncio.timeout(within):
        while not condition():  # noqa: ASYNC110
            await asyncio.sleep(0.01)


class LoopClock:
    def __init__(self):
        self.skew = 0

    def now(self):
        return round((1_800_000_000 + self.monotonic() + self.skew) * SECOND)

    def monotonic(self):
        return asyncio.get_running_loop().time()


def job(instance_id, delay=0, name="timer", execution="first", **policy):
    return Job(JobKey(instance_id, name), execution, after(LoopClock().now(), delay), **policy)


class Listener:
    """Answers each trigger with `verdict`, or holds it if that is None."""

    def __init__(self, verdict=True):
        self.verdict = verdict
        self.triggers = []
        self.times = []
        self.reconnections = 0

    @property
    def ids(self):
        return [trigger.job.key.instance_id for trigger in self.triggers]

    def triggered(self, trigger):
        self.triggers.append(trigger)
        self.times.append(asyncio.get_running_loop().time())
        if self.verdict is not None:
            trigger.answer(self.verdict)

    def reconnected(self):
        self.reconnections += 1


class FaultyLink:
    """One replica's way to etcd."""

    def __init__(self, kv):
        self._kv = kv
        self.cut = False
        self.watching = asyncio.Event()
        self.watching.set()
        self.before_commit = self.after_range = None
        self.commits = []

    def __getattr__(self, name):
        async def call(*args, **kwargs):
            self._check()
            return await getattr(self._kv, name)(*args, **kwargs)

        return call

    async def commit(self, transaction):
        self._check()
        if self.before_commit:
            await self.before_commit(transaction)
        self.commits.append(transaction)
        return await self._kv.commit(transaction)

    async def range(self, prefix, **options):
        self._check()
        page = await self._kv.range(prefix, **options)
        if self.after_range:
            await self.after_range(page)
        return page

    async def watch(self, prefix, after):
        self._check()
        async with aclosing(self._kv.watch(prefix, after)) as watch:
            async for changes in watch:
                await self.watching.wait()
                self._check()
                yield changes

    def _check(self):
        if self.cut:
            raise Unavailable("The link is cut.")


class Replica:
    def __init__(self, cluster, name, kv):
        self.name = name
        self.address = f"{name}:50006"
        self.link = FaultyLink(kv)
        self.registry = Registry()
        self.host = cluster.network.host(name, SCHEDULER)
        rng = Random(cluster.rng.random())
        self.scheduler = Scheduler(
            name, cluster.size, self.link, cluster.clock, rng, self.registry, cluster.settings
        )
        self.task = cluster.spawn(self._run())

    async def _run(self):
        await supervise(self.scheduler.run())

    def metric(self, name, **labels):
        return sum(
            sample.value
            for family in self.registry.collect()
            for sample in family.samples
            if sample.name == name and labels.items() <= sample.labels.items()
        )

    @property
    def partitions(self):
        return self.metric("perdure_scheduler_partitions")

    def kill(self):
        self.link.cut = True
        self.host.crash()
        self.task.cancel()

    async def stop(self):
        self.scheduler.stop()
        await self.task
        await self.host.close()


class Client(Listener):
    def __init__(self, cluster, app, addresses, verdict, certificate):
        super().__init__(verdict)
        self.name = f"sidecar-{len(cluster.clients)}"
        self.host = cluster.network.host(self.name, certificate)
        self.jobs = RemoteJobs(app, addresses, self.host, Random(cluster.rng.random()))
        self.task = cluster.spawn(self.jobs.run(self))

    async def put(self, *jobs):
        await self.jobs.write(jobs, [])


class Cluster:
    def __init__(self, size=3, *, kvs=None, settings=None, seed=0):
        """`kvs` gives each replica its own client of a real etcd."""
        self.size = size
        self.rng = Random(seed)
        self.clock = LoopClock()
        self.kv = kvs[0] if kvs else MemoryKeyValue()
        self.network = Network(self.rng)
        self.settings = settings
        self.replicas = {}
        self.clients = []
        self._kvs = kvs or [self.kv] * size
        self._tasks = []

    async def __aenter__(self):
        for number in range(self.size):
            await self.start(number)
        await self.settled()
        return self

    async def __aexit__(self, *_):
        for process in (*self.clients, *self.replicas.values()):
            process.host.crash()
        for task in self._tasks:
            task.cancel()
        for outcome in await asyncio.gather(*self._tasks, return_exceptions=True):
            if isinstance(outcome, Exception):
                raise outcome

    def spawn(self, work):
        self._tasks.append(task := asyncio.create_task(work))
        return task

    def expect_failure_of(self, task):
        self._tasks.remove(task)

    async def start(self, number):
        replica = self.replicas[number] = Replica(self, f"scheduler-{number}", self._kvs[number])
        await replica.host.serve(replica.address, replica.scheduler.handlers)
        return replica

    async def settled(self):
        live = [replica for replica in self.replicas.values() if not replica.task.done()]
        await until(
            lambda: (
                not any(r.scheduler.trouble for r in live) and sum(r.partitions for r in live) == 32
            )
        )

    async def connect(self, app=ORDERS, *, shards=ALL_SHARDS, verdict=True, only=None):
        addresses = [r.address for n, r in self.replicas.items() if only is None or n in only]
        client = self.client(app, addresses, verdict, certificate=app)
        client.jobs.serve(frozenset(shards))
        await until(lambda: client.jobs.connected_addresses == addresses)
        return client

    def client(self, app, addresses, verdict=True, certificate=None):
        self.clients.append(client := Client(self, app, addresses, verdict, certificate))
        return client

    async def stored(self):
        """The jobs in etcd, by instance id."""
        keyed = [
            (layout.parse_job_key(entry.key)[1], entry.value)
            async for page in pages(self.kv, layout.JOBS)
            for entry in page.entries
        ]
        return {key.instance_id: layout.decode_job(key, value) for key, value in keyed}
