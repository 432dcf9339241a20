"""A simulated deployment that a test breaks in one chosen way, with the production periods."""

import asyncio
import inspect
import logging
from contextlib import contextmanager
from dataclasses import replace
from itertools import count

import pytest

from perdure.placement import SHARD_COUNT
from perdure.wire import state_pb2 as st
from perdure.wire import taskhub_pb2 as pb
from perdure_sidecar.core import commands
from perdure_sidecar.core.draft import Draft
from perdure_sidecar.core.records import TERMINAL, Section, Status, Write
from perdure_sidecar.core.restore import restore
from perdure_sidecar.runtime.metrics import ACTIVITY_RECOVERIES, WAKE_RECOVERIES
from perdure_sidecar.runtime.settings import Periods
from perdure_sidecar.stores.memory import MemoryStore
from tests.recovery import workflows
from tests.recovery.reminders import ReminderLog
from tests.simulation import loop
from tests.simulation.clients import request
from tests.simulation.loop import until
from tests.simulation.world import World

JANITOR_PERIOD = 20
TAKEOVER = 10
"""Seconds from a sidecar's or a scheduler's death until its work goes on."""
NEVER = 10**6
ONLY_THE_JANITOR = Periods(sweep_interval=NEVER, reaper_idle_ttl=NEVER)
"""The sweep would find the same things, and an unloaded instance has no cache to be stale."""

both_paths = pytest.mark.parametrize("fast_path", [True, False], ids=["fast", "default"])


def simulated(schedulers=0):
    """Runs a test on the virtual clock, gives it a `Lab`, and checks the audit afterwards.

    A test whose outcome could depend on chance takes a parameter named `seed`.
    """

    def decorate(test):
        def run(**parameters):
            async def main():
                lab = Lab(schedulers, parameters.get("seed", 0))
                with lab.watching():
                    await test(lab, **parameters)
                assert not lab.world.audit.violations, lab.world.audit.violations

            loop.run(main)

        run.__name__, run.__doc__ = test.__name__, test.__doc__
        run.__signature__ = inspect.Signature(list(inspect.signature(test).parameters.values())[1:])
        return run

    return decorate


def now():
    return asyncio.get_running_loop().time()


def approve(payload='"yes"'):
    event = pb.EventRaisedEvent(name="approve")
    event.input.value = payload
    return st.Command(event=event)


class Lab:
    def __init__(self, schedulers, seed=0):
        workflows.register()
        self.world = World(seed, schedulers)
        self.reminders = ReminderLog(self.world)
        self.warnings = []
        self.reads = []
        """Every read of one instance by a sidecar: (when, its id, whether history was read)."""
        self.clock = loop.Process("outsider")

    @contextmanager
    def watching(self):
        handler = logging.Handler(logging.WARNING)
        handler.emit = lambda record: self.warnings.append(record.getMessage())
        with self.world.watching_logs(), self.reminders.watching():
            logging.getLogger().addHandler(handler)
            yield

    async def deploy(
        self,
        sidecars=1,
        retention=None,
        offload=None,
        policy=None,
        skip_time=False,
        signing=False,
        **settings,
    ):
        kept = {} if retention is None else dict.fromkeys(TERMINAL, retention)
        self.app = self.world.app("orders", kept, offload=offload, **policy or {})
        self.app.skips_time, self.app.signs = skip_time, signing
        self.store, load = self.app.store, self.app.store.load

        async def noted_load(instance_id, sections):
            self.reads.append((now(), instance_id, Section.HISTORY in sections))
            return await load(instance_id, sections)

        self.store.load = noted_load
        self._settings = {"fast_path": True} | settings
        for _ in range(sidecars):
            self.app.add_sidecar(**self._settings)
        await self.balanced()
        await asyncio.sleep(2)  # For the sweeps that a new worker or table sets off.
        return list(self.app.sidecars)

    async def add_replica(self):
        sidecar = self.app.add_sidecar(**self._settings)
        await self.balanced()
        return sidecar

    async def balanced(self):
        def is_balanced():
            alive = [sidecar for sidecar in self.app.sidecars if sidecar.process.alive]
            if not all(sidecar.up and sidecar.worker.connected for sidecar in alive):
                return False
            shares = [len(sidecar.engine.context.shards) for sidecar in alive]
            return all(shares) and sum(shares) == SHARD_COUNT

        await until(is_balanced, 30)

    def id_on(self, sidecar, prefix="w"):
        ids = (f"{prefix}{number}" for number in count())
        return next(i for i in ids if sidecar.engine.context.owns(i) and i not in self.store.runs)

    # ---- As a client

    async def call(self, method, instance_id, *args):
        return await self._sidecar_for(instance_id).call(method, instance_id, *args)

    async def start(self, instance_id, name, plan, wait=0):
        return await self._sidecar_for(instance_id).call(
            "start", request(instance_id, name, plan), wait
        )

    async def begin(self, instance_id, name, plan):
        """Returns once its first turn is committed."""
        await self.start(instance_id, name, plan, wait=5)
        assert self.status(instance_id) != Status.PENDING
        return instance_id

    async def approve(self, instance_id):
        await self.call("raise_event", instance_id, "approve", '"yes"')

    def _sidecar_for(self, instance_id):
        return self.app.owner_of(instance_id) or next(s for s in self.app.sidecars if s.up)

    # ---- What happened

    def status(self, instance_id):
        row = self.store.rows.get(instance_id)
        return row.status if row else Status.PURGED

    async def reaches(self, instance_id, status, within):
        await until(
            lambda: self.status(instance_id) == status,
            within,
            lambda: f"{instance_id} is {self.status(instance_id).name}",
        )

    async def outputs(self, instance_ids, within):
        def unfinished():
            runs = ((i, self.store.last(i)) for i in instance_ids)
            return [i for i, run in runs if run is None or run.status not in TERMINAL]

        await until(lambda: not unfinished(), within, lambda: f"{unfinished()} did not finish")
        await asyncio.sleep(0.005)  # The store's longest reply: the sidecar has now counted it.
        runs = [self.store.last(instance_id) for instance_id in instance_ids]
        assert [run for run in runs if run.status != Status.COMPLETED] == []
        return [run.output for run in runs]

    async def output(self, instance_id, within):
        return (await self.outputs([instance_id], within))[0]

    async def stall(self, instance_id, within=5):
        """Waits until it is stalled, and returns the stall."""
        await self.reaches(instance_id, Status.STALLED, within)
        return st.Header.FromString(self.store.rows[instance_id].header).stall

    def kinds(self, instance_id):
        return [event.WhichOneof("eventType") for event in self.store.last(instance_id).history]

    def body_starts(self, instance_id):
        """How often each of its activities was started."""
        return [n for key, n in sorted(self.world.bodies.starts.items()) if key[0] == instance_id]

    async def bodies_running(self, number, within=2):
        await until(lambda: len(self.world.bodies.live()) == number, within, self.world.bodies.live)

    def wakes(self, status):
        return self.app.metric("local_wake_count", status=status)

    def drives(self, status):
        return self.app.metric("local_activity_count", status=status)

    def folds(self, status):
        return self.app.metric("completions_fold_count", status=status)

    def recoveries(self):
        """Those of the statuses that alerts watch which have been counted."""
        counts = {status: self.wakes(status) for status in WAKE_RECOVERIES}
        counts |= {status: self.drives(status) for status in ACTIVITY_RECOVERIES}
        return {status: number for status, number in counts.items() if number}

    # ---- Behind every sidecar's back

    def without_arrival_sweeps(self, sidecar):
        """Each worker that connects would otherwise recover the instance before its janitor."""
        sidecar.engine._sweep.worker_arrived = lambda: None

    async def snapshot(self, instance_id):
        return await MemoryStore.load(self.store, instance_id, tuple(Section))

    async def plant(self, instance_id, change):
        """Commits a command or a decision, as a sidecar would that died before acting on it."""
        snapshot = await self.snapshot(instance_id)
        draft = Draft(
            instance_id,
            snapshot and restore(snapshot),
            now=self.clock.now(),
            policy=self.app.policy,
            new_id=lambda: f"{self.world.rng.getrandbits(64):x}",
        )
        if isinstance(change, st.Command):
            commands.apply(draft, change)
        else:
            change(draft)
        await self.store.commit(draft.seal()[1])

    async def plant_start(self, instance_id, name, plan):
        start = pb.ExecutionStartedEvent(name=name, input=request(instance_id, name, plan).input)
        await self.plant(instance_id, st.Command(start=st.Start(event=start)))

    async def corrupt(self, instance_id, header=None, **changes):
        """Changes stored bytes and leaves the fence alone, as a failing disk would."""
        row = self.store.rows[instance_id]
        write = Write(instance_id, row.fence, row._replace(header=header or row.header))
        await MemoryStore.commit(self.store, replace(write, **changes))
