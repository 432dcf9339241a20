"""Real sidecars and schedulers in one process, over in-memory stores and an in-memory network."""

import asyncio
import logging
from contextlib import contextmanager
from dataclasses import replace
from random import Random

from perdure.metrics import Registry
from perdure.tasks import CriticalTaskFailed, supervise
from perdure.transport import SCHEDULER, Identity
from perdure_scheduler.embedded import EmbeddedJobs
from perdure_scheduler.kv.memory import MemoryKeyValue
from perdure_scheduler.scheduler import Scheduler
from perdure_sidecar.cluster.membership import RemoteMembership
from perdure_sidecar.cluster.remote_jobs import RemoteJobs
from perdure_sidecar.cluster.replica import Replica
from perdure_sidecar.core.policy import Policy
from perdure_sidecar.runtime.engine import Engine
from perdure_sidecar.runtime.metrics import PREFIX
from perdure_sidecar.runtime.settings import Settings
from perdure_sidecar.runtime.skipping.clock import clock_for
from perdure_sidecar.signing.signer import Signer
from perdure_sidecar.signing.store import SignedStore
from perdure_sidecar.stores.checking import CheckedStore
from tests.simulation.audit import Audit, AuditedStore
from tests.simulation.blobs import BlobLink
from tests.simulation.bodies import Bodies
from tests.simulation.bugs import is_injected
from tests.simulation.keys import certificate_of
from tests.simulation.links import EtcdLink, StoreLink
from tests.simulation.loop import Gone, Process, outside, until
from tests.simulation.rates import Rates
from tests.simulation.worker import Worker
from tests.simulation.workflows import SECRET
from tests.support.memory_transport import Network

NAMESPACE = "default"
GRACE = 5.0


class World:
    """With no schedulers, each sidecar embeds its own."""

    def __init__(self, seed=0, schedulers=0):
        self.rng = Random(seed)
        self.audit = Audit()
        self.bodies = Bodies(self.audit)
        self.rates = Rates(self)
        self.network = Network(self.fork())
        self.etcd = MemoryKeyValue()
        self.schedulers = [SchedulerNode(self, f"scheduler-{i}") for i in range(schedulers)]
        self.apps = {}
        self.doubled_answers = 0.0
        self.astray_answers = 0.0
        for scheduler in self.schedulers:
            scheduler.start()

    def fork(self):
        return Random(self.rng.getrandbits(64))

    def app(self, app_id="orders", retention=None, **policy):
        app = self.apps[app_id] = App(self, app_id, retention=retention or {}, **policy)
        return app

    @property
    def sidecars(self):
        return [sidecar for app in self.apps.values() for sidecar in app.sidecars]

    async def ready(self):
        await until(lambda: all(s.up and s.worker.connected for s in self.sidecars), within=60)

    @contextmanager
    def watching_logs(self):
        """A logged exception is a bug unless it was injected, and so is a payload in a log line."""
        handler = logging.Handler()
        handler.emit = self._inspect_log
        root = logging.getLogger()
        handlers, root.handlers = root.handlers, [handler]
        try:
            yield
        finally:
            root.handlers = handlers

    def _inspect_log(self, record):
        line = logging.Formatter().format(record)
        excused = not record.exc_info or is_injected(record.exc_info[1])
        self.audit.check(excused, f"an exception was logged: {line}")
        self.audit.check(SECRET not in line, f"a payload was logged: {line}")


class App:
    def __init__(self, world, app_id, **policy):
        self.world = world
        self.id = app_id
        self.store = AuditedStore(f"store of {app_id}", world.audit)
        self.policy = Policy(app_id, NAMESPACE, **policy)
        self.sidecars = []
        self.skips_time = False
        self.signs = False
        """Whether the sidecars that start from now on sign history."""
        self.certificate = self.retired_ca = None
        """What they then use, if not a certificate of the simulation's own authority."""

    def add_sidecar(self, *, with_worker=True, **settings):
        name = f"{self.id}-{len(self.sidecars)}"
        sidecar = Sidecar(self, name, Settings(self.policy, **settings))
        self.sidecars.append(sidecar)
        sidecar.start()
        if with_worker:
            sidecar.start_worker()
        return sidecar

    def owner_of(self, instance_id):
        owners = (s for s in self.sidecars if s.up and s.engine.context.owns(instance_id))
        return next(owners, None)

    def metric(self, name, /, **labels):
        return sum(sidecar.metric(name, **labels) for sidecar in self.sidecars)


class _Node:
    def __init__(self, world, name, identity):
        self.world = world
        self.name = name
        self._identity = identity
        self.skew = 0.0
        self.process = None
        self.bugs = None
        self.exits = 0
        """How often it stopped itself, because one of its loops had failed."""

    def _new_process(self):
        if self.process:
            self.kill()
        self.process = Process(self.name, self.skew)
        self.process.bugs = self.bugs
        self.host = self.world.network.host(self.name, self._identity)

    async def _supervised(self, main):
        """A process that exits is started again, as it would be in Kubernetes."""
        try:
            await supervise(main)
        except Exception as error:
            if not isinstance(error, CriticalTaskFailed):  # Its cause has been logged.
                logging.exception("%s exited", self.name)
            self.exits += 1
            self.kill()
            outside(self._restart(self.process))

    async def _restart(self, exited):
        await asyncio.sleep(1)
        if self.process is exited:
            self.start()

    def set_bugs(self, strikes):
        self.bugs = self.process.bugs = strikes

    def kill(self):
        if self.process.alive:
            self.process.kill()
            self.host.crash()

    def set_skew(self, seconds):
        self.skew = self.process.skew = seconds
        if isinstance(self, Sidecar):
            self.world.audit.order.skewed(seconds)


class Sidecar(_Node):
    def __init__(self, app, name, settings):
        super().__init__(app.world, name, Identity(NAMESPACE, app.id))
        self.app = app
        self.settings = settings
        self.link = StoreLink(app.store, app.world.fork())
        self.blob_link = BlobLink(app.store.target, app.world.fork())
        self.engine = None
        self.worker = None
        self.more_workers = []
        self.streams = []
        self._registries = []
        self._membership = None
        self._lease_regained_at = -1.0

    @property
    def up(self):
        return self.process.alive and self.engine is not None and self.engine.ready

    def start(self, **changes):
        self.settings = replace(self.settings, **changes)
        self._new_process()
        self.engine = None
        self._registries.append(Registry())
        self.process.spawn(self._supervised(self._run(self.world.fork())))

    def lost_lease_since(self, moment):
        if self._membership is None:
            return False
        return not self._membership.holds_lease or self._lease_regained_at >= moment

    def reconfigure(self, **changes):
        self.settings = replace(self.settings, **changes)
        self.process.soon(self.engine.reconfigure, self.settings)

    def start_worker(self, **switches):
        self.worker = Worker(self.world, self, **switches)
        return self.worker

    def add_worker(self, **switches):
        """A further worker, beside `worker`."""
        peer = f"worker-{len(self.more_workers) + 2}"
        self.more_workers.append(Worker(self.world, self, peer, **switches))
        return self.more_workers[-1]

    def kill(self):
        super().kill()
        streams, self.streams = self.streams, []
        for stream in streams:
            stream.close()

    async def stop(self):
        if self.engine:
            await self.process.call(self._stop, GRACE)
        self.kill()

    async def call(self, method, *args, app="", **kwargs):
        """A client's call: a method of `WorkflowClient`."""

        async def serve():
            if not self.up:
                raise Gone(self.name)
            return await getattr(self.engine.workflows(app), method)(*args, **kwargs)

        return await self.process.call(serve)

    def metric(self, name, /, **labels):
        """Summed over every process that has had this name."""
        return sum(
            sample.value
            for registry in self._registries
            for family in registry.collect()
            for sample in family.samples
            if sample.name == PREFIX + name and labels.items() <= sample.labels.items()
        )

    def _report_order(self, store):
        order, perform, commit = self.world.audit.order, self.engine.perform, store.commit

        def noted_perform(command):
            order.arrived(self, command)
            return perform(command)

        def noted_commit(write):
            order.writing(self, write)
            return commit(write)

        self.engine.perform, store.commit = noted_perform, noted_commit

    def _signed_store(self):
        files = self.app.certificate or certificate_of(self._identity)
        signer = Signer(files, self.app.retired_ca, self._identity, self.process)
        return SignedStore(
            *(self.link, signer, self.process, self._registries[-1]),
            memory_bytes=self.settings.cache_bytes // 2,
            allows_unsigned=lambda: self.settings.allow_unsigned,
        )

    async def _run(self, rng):
        parts = {"clock": self.process, "rng": rng, "registry": self._registries[-1]}
        parts["blob_stores"] = self.blob_link
        parts["signed_store"] = signed = self._signed_store() if self.app.signs else None
        parts["store"] = CheckedStore(signed or self.link, self.process, self._registries[-1])
        if not self.world.schedulers:
            if self.app.skips_time:
                parts["clock"] = await clock_for(parts["store"], self.process, skip_time=True)
            self.jobs = EmbeddedJobs(parts["clock"])
            self.engine = Engine(self.settings, jobs=self.jobs, **parts)
            self._stop = self.engine.stop
            self._report_order(parts["store"])
            await self.engine.start()
            await asyncio.Event().wait()
        addresses = [scheduler.address for scheduler in self.world.schedulers]
        self.jobs = RemoteJobs(self._identity, addresses, self.host, rng)
        self._membership = RemoteMembership(
            addresses,
            namespace=NAMESPACE,
            app_id=self.app.id,
            store_identity=self.app.store.identity,
            transport=self.host,
            clock=self.process,
            rng=rng,
        )
        parts |= {"transport": self.host, "membership": self._membership}
        replica = self.replica = Replica(self.settings, jobs=self.jobs, **parts)
        self.engine, self._stop = replica.engine, replica.stop
        self._report_order(parts["store"])
        restored = replica.contact_restored

        def note_restored():
            self._lease_regained_at = self.process.monotonic()
            restored()

        replica.contact_restored = note_restored
        await replica.start(f"{self.name}:50002", self.name)
        await replica.refusal


class SchedulerNode(_Node):
    def __init__(self, world, name):
        super().__init__(world, name, SCHEDULER)
        self.address = f"{name}:50006"
        self.link = EtcdLink(world.etcd, world.fork())

    def start(self):
        self._new_process()
        self.process.spawn(self._supervised(self._run(self.world.fork())))

    async def _run(self, rng):
        self.registry, replicas = Registry(), len(self.world.schedulers)
        self.scheduler = Scheduler(self.name, replicas, self.link, self.process, rng, self.registry)
        await self.host.serve(self.address, self.scheduler.handlers)
        await self.scheduler.run()
