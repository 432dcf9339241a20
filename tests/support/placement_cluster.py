"""Schedulers' placement and sidecars' memberships, with nothing else, on a virtual clock."""

import asyncio
import functools
from contextlib import suppress
from random import Random

import async_solipsism

from perdure.metrics import Registry
from perdure.placement import ALL_SHARDS, Member, MembershipRefused
from perdure.transport import SCHEDULER, Handlers, Identity
from perdure_scheduler.kv.memory import MemoryKeyValue
from perdure_scheduler.kv.protocol import KeyValueError, Unavailable
from perdure_scheduler.placement import PlacementService
from perdure_sidecar.cluster.membership import RemoteMembership
from tests.support.memory_transport import Network

ORDERS = Identity("shop", "orders")


def virtual(test):
    """Runs an async test on a virtual clock."""

    @functools.wraps(test)
    def run(*args, **kwargs):
        with asyncio.Runner(loop_factory=async_solipsism.EventLoop) as runner:
            try:
                return runner.run(test(*args, **kwargs))
            finally:
                runner.run(_cancel_the_rest())

    return run


async def _cancel_the_rest():
    """The runner would wait for ever for a task that loses its cancellation."""
    tasks = asyncio.all_tasks() - {asyncio.current_task()}
    for task in tasks:
        task.cancel()
    await asyncio.sleep(10)
    survivors = [task for task in tasks if not task.done()]
    for task in survivors:
        task.cancel()
    assert survivors == []


def now():
    return asyncio.get_running_loop().time()


async def until(condition, within):
    """Returns how long it took."""
    start = now()
    while not condition():
        assert now() - start < within, f"still false after {within} s"
        await asyncio.sleep(0.05)
    return now() - start


class LoopClock:
    """Each has an origin of its own, as each host does."""

    def __init__(self, rng):
        self.origin = rng.uniform(0, 1e6)

    def monotonic(self):
        return self.origin + now()


class EtcdLink:
    """One scheduler's way to etcd."""

    def __init__(self, kv, rng):
        self._kv, self._rng = kv, rng
        self.cut = False
        self.unknown_outcomes = 0
        """The chance that a commit fails, and yet is applied then or later."""
        self._late = []

    def __getattr__(self, method):
        async def call(*args, **kwargs):
            await asyncio.sleep(self._rng.uniform(0.001, 0.005))
            if self.cut:
                await asyncio.sleep(2)
                raise Unavailable("cut off")
            if method == "commit" and self._rng.random() < self.unknown_outcomes:
                self._late.append(asyncio.create_task(self._commit_late(*args)))
                raise Unavailable("no answer")
            return await getattr(self._kv, method)(*args, **kwargs)

        return call

    async def _commit_late(self, transaction):
        await asyncio.sleep(self._rng.choice([0, 0, 1, 10]))
        with suppress(KeyValueError):
            await self._kv.commit(transaction)


class Scheduler:
    def __init__(self, cluster, name):
        self.name, self.registry, rng = name, Registry(), cluster.rng
        self.host = cluster.network.host(name, SCHEDULER)
        self.etcd = EtcdLink(cluster.kv, rng)
        self.service = PlacementService(
            name, kv=self.etcd, clock=LoopClock(rng), rng=rng, registry=self.registry
        )
        self.task = asyncio.create_task(self._run())

    async def _run(self):
        handlers = Handlers()
        self.service.register(handlers)
        await self.host.serve(":1", handlers)
        await self.service.run()

    def kill(self, silently=False):
        self.etcd.cut = True
        self.host.crash(silently=silently)
        self.task.cancel()

    def metric(self, name):
        return next(m.samples[0].value for m in self.registry.collect() if m.name == name)


class Listener:
    """Drives shards as a sidecar does, and notes any breach of what a listener is promised."""

    def __init__(self, member, changed=lambda: None):
        self.member = member
        self.shards = frozenset()
        self.prepared = self.active = None
        self.lost = False
        self.events, self.breaches = [], []
        self.may_prepare = asyncio.Event()
        self.may_prepare.set()
        self._preparing = False
        self._changed = changed
        self._incarnations = []

    async def prepare(self, table):
        last = self.prepared
        self._expect(not self._preparing, "overlapping calls")
        self._expect(self.member in table.members, "a table without this member")
        if last and last.incarnation == table.incarnation:
            self._expect(table.version > last.version, "an older table")
        else:
            self._expect(table.incarnation not in self._incarnations, "an older incarnation")
            self._incarnations.append(table.incarnation)
        self._preparing = True
        await self.may_prepare.wait()
        self._preparing = False
        self.shards &= table.shards_of(self.member.id)
        self.prepared = table
        self._note("prepare")

    def activate(self, table):
        self._expect(table == self.prepared and not self._preparing, "not the last one prepared")
        self._expect(table != self.active, "activated twice")
        self.active, self.shards = table, table.shards_of(self.member.id)
        self._note("activate")

    def contact_lost(self):
        self._expect(not self.lost, "lost twice")
        self.lost = True
        self._note("lost")

    def contact_restored(self):
        self._expect(self.lost, "restored but not lost")
        self.lost = False
        self._note("restored")

    def _expect(self, holds, breach):
        if not holds:
            self.breaches.append(breach)

    def _note(self, event):
        self.events.append(event)
        self._changed()


class Sidecar(Listener):
    def __init__(self, cluster, name, store, app, certificate):
        cluster.started += 1
        super().__init__(Member(f"{name}#{cluster.started}", f"{name}:2"), cluster.check)
        self.name, self.app, self.refusal = name, app, None
        self.host = cluster.network.host(name, certificate)
        self.membership = RemoteMembership(
            cluster.addresses,
            namespace=app.namespace,
            app_id=app.app_id,
            store_identity=store,
            transport=self.host,
            clock=LoopClock(cluster.rng),
            rng=cluster.rng,
        )
        self.task = asyncio.create_task(self._run())

    async def _run(self):
        try:
            await self.membership.run(self.member, self)
        except MembershipRefused as refusal:
            self.refusal = str(refusal)
            self.host.crash()

    def kill(self, silently=False):
        self.host.crash(silently=silently)
        self.task.cancel()


class Cluster:
    def __init__(self, seed=0, schedulers=3):
        self.rng = Random(seed)
        self.network = Network(self.rng)
        self.kv = MemoryKeyValue()
        self.addresses = [f"scheduler-{number}:1" for number in range(schedulers)]
        self.schedulers = [Scheduler(self, address[:-2]) for address in self.addresses]
        self.sidecars = []
        self.started = 0
        self.breaches = []

    async def __aenter__(self):
        return self

    async def __aexit__(self, *_):
        for process in (*self.schedulers, *self.sidecars):
            if process.task.done() and not process.task.cancelled():
                process.task.result()
            process.kill()
        assert self.breaches + [each for s in self.sidecars for each in s.breaches] == []

    @property
    def leader(self):
        return next((s for s in self.schedulers if s.host.up and s.service.leading), None)

    @property
    def running(self):
        return [sidecar for sidecar in self.sidecars if sidecar.host.up]

    def restart(self, scheduler):
        self.schedulers[self.schedulers.index(scheduler)] = Scheduler(self, scheduler.name)

    def add(self, name, *, store="one", app=ORDERS, certificate=None):
        self.sidecars.append(Sidecar(self, name, store, app, certificate or app))
        return self.sidecars[-1]

    async def start(self, names):
        sidecars = [self.add(name) for name in names]
        await until(lambda: settled(sidecars), 10)
        for sidecar in sidecars:
            sidecar.events.clear()
        return sidecars

    def check(self):
        """No two members that hold a lease drive the same shard."""
        holders = [s for s in self.running if not s.lost]
        for position, one in enumerate(holders):
            for other in holders[:position]:
                if one.app == other.app and one.shards & other.shards:
                    self.breaches.append(f"{one.member.id} and {other.member.id} at {now():.3f}")


def settled(sidecars):
    """They are the members of one active table, and drive every shard between them."""
    table = sidecars[0].active
    return (
        table is not None
        and all(s.active == s.prepared == table and not s.lost for s in sidecars)
        and set(table.members) == {s.member for s in sidecars}
        and frozenset().union(*(s.shards for s in sidecars)) == ALL_SHARDS
    )
