"""Faults of the app's own code and workers. Each is mended after a while, and may fail nothing."""

import asyncio
from contextlib import asynccontextmanager, suppress

from perdure.wire import taskhub_pb2 as pb
from perdure_sidecar.core.policy import ActivityPolicy
from perdure_sidecar.core.records import Status
from tests.simulation import workflows
from tests.simulation.clients import UNKNOWN, Client, request

OF_WORKERS = ("poison_work", "deafen_worker", "drop_code", "break_replay")
POISON = "poison"


def policies(timeouts):
    return (
        ActivityPolicy(workflows.TIMED, timeout=workflows.TIMEOUT if timeouts else None),
        ActivityPolicy(POISON, max_deliveries=3),
        ActivityPolicy("*", on_missing="stall"),
    )


def with_a_step_before(workflow):
    """Only a replay meets the new step, so no history records it and a rollback mends them all."""

    def changed(ctx, plan):
        if ctx.is_replaying:
            yield workflows.step(ctx, "added", name="added")
        return (yield from workflow(ctx, plan))

    return changed


WRONG_CODE = {
    workflow.__name__: with_a_step_before(workflow)
    for workflow in (workflows.chain, workflows.fan, workflows.sleeper, workflows.family)
}


class BadWorkers:
    """The part of `Faults` that goes wrong in workers."""

    async def poison_work(self):
        app = self._pick(self._world.sidecars).app
        instance_id = f"p{self._rng.getrandbits(32)}"
        kind = self._rng.choice(("activity", "activity", "workflow"))

        def is_poison(item):
            return (item.kind, item.instance_id) == (kind, instance_id)

        async with self._released(app.sidecars, dies_on=is_poison):
            await self._start_extra(app, instance_id, "fan", {"steps": 1, "name": POISON})
            await self._a_while()

    async def deafen_worker(self):
        sidecar = self._pick(self._world.sidecars)
        if self._rng.random() < 0.5:
            worker = sidecar.add_worker(deaf=True)
            await self._a_long_while()
            worker.kill()
        else:
            worker, sidecar.worker.deaf = sidecar.worker, True
            await self._a_long_while()
            if worker.process.alive and worker.deaf:
                worker.redeploy()

    async def drop_code(self):
        """A first turn that no worker has the code for fails, so those come before the release."""
        app = self._pick(self._world.sidecars).app
        if app in self._releasing:
            return
        lacks = set(self._rng.sample(("echo", "mail", workflows.TIMED), 2))
        self._releasing.append(app)
        instance_id = f"r{self._rng.getrandbits(32)}"
        await self._start_extra(app, instance_id, "retired", {"steps": 3, "seconds": 1})
        self._retired.append((app, instance_id))
        runs = [app.store.last(i) for owner, i in self._retired if owner is app]
        if all(run and run.status != Status.PENDING for run in runs):
            lacks.add("retired")
        async with self._released(self._some(app.sidecars), lacks=lacks):
            await self._a_while()
        self._releasing.remove(app)

    async def break_replay(self):
        app = self._pick(self._world.sidecars).app
        async with self._released(self._some(app.sidecars), code=WRONG_CODE):
            await self._a_while()

    @asynccontextmanager
    async def _released(self, sidecars, **switches):
        workers = [sidecar.worker for sidecar in sidecars if sidecar.worker.process.alive]
        for worker in workers:
            worker.redeploy(**switches)
        yield
        for worker in workers:
            if worker.process.alive:
                worker.redeploy()

    async def _start_extra(self, app, instance_id, name, plan):
        """Like every workflow, it has to finish once the faults are mended."""
        with suppress(*UNKNOWN):
            async with asyncio.timeout(5):
                await self._pick(app.sidecars).call("start", request(instance_id, name, plan), 2)

    def _some(self, sidecars):
        return self._rng.sample(sidecars, self._rng.choice((1, len(sidecars), len(sidecars))))

    async def _a_long_while(self):
        await asyncio.sleep(self._rng.uniform(1, 45))


async def retry_crash_stalls(world):
    """What an operator does once the code is mended. No other stall needs one."""
    while True:
        for app in world.apps.values():
            for row in list(app.store.rows.values()):
                if row.stall_reason == pb.WORKER_KEEPS_CRASHING:
                    await Client(app, row.instance_id).retry()
        await asyncio.sleep(2)
