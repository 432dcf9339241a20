"""The things that go wrong. Each fault undoes itself, so healing is waiting for them to end."""

import asyncio
from contextlib import suppress

from perdure_sidecar.core.errors import Unavailable, WorkflowError
from perdure_sidecar.core.records import TERMINAL
from tests.simulation.bad_workers import BadWorkers
from tests.simulation.bugs import Bug, RandomAwaits
from tests.simulation.clients import request
from tests.simulation.loop import Gone
from tests.simulation.newer_release import unknown_command
from tests.support.memory_transport import Fate
from tests.support.unreadable_rows import UNREADABLE, make_unreadable


class Faults(BadWorkers):
    def __init__(self, world):
        self._world = world
        self._rng = world.fork()
        self._victim = None
        self._busy = []
        """Nodes that a fault is taking down or bringing up."""
        self._releasing = []
        """Apps whose workers lack code at the moment."""
        self._retired = []

    async def cause(self, kinds, seconds, mean_gap):
        loop = asyncio.get_running_loop()
        end = loop.time() + seconds
        async with asyncio.TaskGroup() as faults:
            while loop.time() < end:
                await asyncio.sleep(self._rng.expovariate(1 / mean_gap))
                self._victim = await self._next_writer() if self._rng.random() < 0.7 else None
                kind = self._rng.choice(kinds)
                self._world.audit.note("fault", kind)
                faults.create_task(getattr(self, kind)())

    async def crash_sidecar(self):
        async def crash(sidecar):
            sidecar.kill()
            await self._a_while()
            self._restart(sidecar)

        await self._with_one_of(self._world.sidecars, crash)

    async def roll_sidecar(self):
        async def roll(sidecar):
            with suppress(Bug, Gone):
                await sidecar.stop()
            sidecar.kill()
            await asyncio.sleep(self._rng.uniform(0, 2))
            self._restart(sidecar)
            while not sidecar.up and self._world.bodies.strict:  # noqa: ASYNC110
                await asyncio.sleep(0.1)

        if not (self._busy and self._world.bodies.strict):  # A rollout takes one at a time.
            await self._with_one_of(self._world.sidecars, roll)

    async def crash_scheduler(self):
        async def crash(scheduler):
            scheduler.kill()
            await self._a_while()
            scheduler.start()

        await self._with_one_of(self._world.schedulers, crash)

    async def crash_all_schedulers(self):
        await asyncio.gather(*(self.crash_scheduler() for _ in self._world.schedulers))

    async def pause(self):
        async def pause(node):
            node.process.pause()
            await self._a_while()
            node.process.resume()

        await self._with_one_of(self._nodes(), pause)

    async def crash_worker(self):
        async def crash(sidecar):
            sidecar.worker.kill()
            await self._a_while()
            sidecar.start_worker()

        await self._with_one_of(self._world.sidecars, crash)

    async def drop_stream(self):
        self._pick(self._world.sidecars).worker.drop_stream()

    async def slow_turns(self):
        worker = self._pick(self._world.sidecars).worker
        worker.turn_seconds = self._rng.choice((0.5, 2, 5))
        await self._a_while()
        worker.turn_seconds = 0

    async def partition(self):
        network = self._world.network
        one, other = (node.name for node in self._rng.sample(self._nodes(), 2))
        cut = self._rng.choice((network.drop, network.refuse))
        cut(one, other, both_ways=self._rng.random() < 0.7)
        await self._a_while()
        network.heal(one, other)

    async def isolate(self):
        name = self._pick(self._nodes()).name
        self._world.network.isolate(name)
        await self._a_while()
        self._world.network.heal(name)

    async def reset_connections(self):
        self._world.network.reset(*(node.name for node in self._rng.sample(self._nodes(), 2)))

    async def garble_messages(self):
        self._world.network.odds = {fate: 0.08 for fate in Fate if fate is not Fate.NORMAL}
        await self._a_while()
        self._world.network.odds = {}

    async def flaky_storage(self):
        link = self._pick(self._nodes()).link
        link.error_rate = 0.2
        await self._a_while()
        link.error_rate = 0

    async def storage_outage(self):
        nodes = self._rng.choice((self._nodes()[:1], self._world.sidecars, self._world.schedulers))
        for node in nodes:
            node.link.down = True
        await self._a_while()
        for node in nodes:
            node.link.down = False

    async def flaky_blobs(self):
        link = self._pick(self._world.sidecars).blob_link
        link.error_rate = 0.2
        await self._a_while()
        link.error_rate = 0

    async def blob_outage(self):
        for sidecar in self._world.sidecars:
            sidecar.blob_link.down = True
        await self._a_while()
        for sidecar in self._world.sidecars:
            sidecar.blob_link.down = False

    async def lose_blobs(self):
        target = self._pick(self._world.sidecars).app.store.target
        lost = list(target.blobs)[-self._rng.randint(1, 10) :]
        target.hidden.update(lost)
        await self._a_while()
        target.hidden.difference_update(lost)

    async def skew_clock(self):
        node = self._pick(self._nodes())
        node.set_skew(self._rng.choice((-1, 1)) * self._rng.choice((0.01, 2, 30)))
        await self._a_while()
        if self._rng.random() < 0.7:
            node.set_skew(0)

    async def wipe_etcd(self):
        self._world.etcd.wipe()

    async def compact_etcd(self):
        await self._world.etcd.compact(self._world.etcd.revision)

    async def raise_at_awaits(self):
        nodes = self._rng.choice(([self._pick(self._nodes())], self._world.sidecars))
        strikes = RandomAwaits(self._rng, share=self._rng.choice((0.03, 0.1, 0.3)))
        for node in nodes:
            node.set_bugs(strikes)
        await self._a_while()
        for node in nodes:
            node.set_bugs(None)

    async def send_unknown_command(self):
        sender, app = self._pick(self._world.sidecars), self._pick(self._world.sidecars).app
        command = unknown_command(app.id, self._rng.choice([*app.store.rows, "nobody"]))
        if sender.up:
            with suppress(Bug, Gone, WorkflowError):
                reply = await sender.process.call(sender.engine._router.send, command, 1)
                self._world.audit.check(False, f"an unknown command was answered: {reply}")

    async def write_in_newer_format(self):
        """A later release writes a few live instances, and is rolled back for a while."""
        app = self._pick(self._world.sidecars).app
        if app.signs:
            return  # These writes are not signed, as that release's would be.
        store = app.store
        live = [i for i, row in store.rows.items() if row.status not in TERMINAL]
        await self._damage(store, self._rng.sample(live, min(3, len(live))), "newer format")

    async def damage_row(self):
        """Its workflow is started for the purpose. All the others have to finish regardless."""
        sidecar, instance_id = self._pick(self._world.sidecars), f"d{self._rng.getrandbits(32)}"
        self._world.abandoned.append((sidecar.app, instance_id))
        with suppress(Bug, Gone, Unavailable):
            await sidecar.call("start", request(instance_id, "sleeper", 2), 1)
            await self._damage(sidecar.app.store, [instance_id], self._rng.choice([*UNREADABLE]))

    async def _damage(self, store, instance_ids, damage):
        intact = [i for i in instance_ids if i in store.rows and store.is_intact(i)]
        repairs = [make_unreadable(store, instance_id, damage) for instance_id in intact]
        await self._a_while()
        for repair in repairs:
            repair()

    async def _next_writer(self):
        """The moments around a commit are the ones that matter, and chance rarely hits them."""
        writers = asyncio.Queue()
        for node in self._world.sidecars:
            node.link.on_request = lambda call, n=node: call == "commit" and writers.put_nowait(n)
        with suppress(TimeoutError):
            async with asyncio.timeout(1):
                writer = await writers.get()
                await asyncio.sleep(self._rng.uniform(0, 0.012))
                return writer
        return None

    def _pick(self, nodes):
        return self._victim if self._victim in nodes else self._rng.choice(nodes)

    def _nodes(self):
        return self._world.sidecars + self._world.schedulers

    def _restart(self, sidecar):
        flip = self._world.gate == "mixed" and self._rng.random() < 0.5
        sidecar.start(fast_path=sidecar.settings.fast_path != flip)

    async def _a_while(self):
        await asyncio.sleep(self._rng.choice((0.05, 1, 4, 8, 15)) * self._rng.uniform(0.5, 1.5))

    async def _with_one_of(self, nodes, act):
        free = [node for node in nodes if node not in self._busy]
        if free:
            self._busy.append(node := self._pick(free))
            await act(node)
            self._busy.remove(node)


OF_ONE_SIDECAR = (
    *("crash_sidecar", "roll_sidecar", "pause", "crash_worker", "drop_stream"),
    *("flaky_storage", "storage_outage", "skew_clock", "slow_turns"),
    *("raise_at_awaits", "send_unknown_command", "write_in_newer_format", "damage_row"),
)
OF_A_CLUSTER = (
    *OF_ONE_SIDECAR,
    *("crash_scheduler", "crash_all_schedulers", "wipe_etcd", "compact_etcd"),
    *("partition", "isolate", "reset_connections", "garble_messages"),
)
OF_BLOBS = ("flaky_blobs", "blob_outage", "lose_blobs")
CUT_OFF = ("pause", "partition", "isolate")
"""Only these can cost one sidecar its lease while the others keep theirs."""
OF_THE_NETWORK = (*CUT_OFF, "garble_messages")
ROUTINE = ("roll_sidecar",)
"""What a deployment does on purpose. It excuses no failed call and no second body."""
