"""One scheduler replica. It does no I/O of its own, so a simulation can run many in one process.

scheduler = Scheduler("scheduler-0", 3, kv, clock, rng, registry)
await transport.serve("0.0.0.0:50006", scheduler.handlers)
await supervise(scheduler.run())
"""

import asyncio
from random import Random

from perdure.clock import Clock
from perdure.metrics import Registry
from perdure.tasks import Tasks
from perdure.transport import Handlers
from perdure_scheduler.backlog import BacklogGauge
from perdure_scheduler.jobs.service import JobService
from perdure_scheduler.kv.protocol import KeyValue
from perdure_scheduler.placement import PlacementService
from perdure_scheduler.settings import SchedulerSettings


class Scheduler:
    """One scheduler replica: the job service and the placement service, which stop together.

    `process.serve` runs it on etcd and gRPC, and the simulation on their in-memory versions. The
    caller serves `handlers` and then awaits `run`.
    """

    def __init__(
        self,
        replica_id: str,
        replica_count: int,
        kv: KeyValue,
        clock: Clock,
        rng: Random,
        registry: Registry,
        settings: SchedulerSettings | None = None,
    ) -> None:
        self._settings = settings = settings or SchedulerSettings()
        self.handlers = Handlers()
        self._jobs = JobService(replica_id, replica_count, kv, clock, rng, registry, settings)
        self._jobs.mount(self.handlers)
        self._placement = PlacementService(
            replica_id, kv=kv, clock=clock, rng=rng, registry=registry, replica_count=replica_count
        )
        self._placement.register(self.handlers)
        BacklogGauge(registry, self._placement.accounts, self._jobs.parked)
        self._stopping = asyncio.Event()

    @property
    def trouble(self) -> str:
        """Why the replica is not ready, or an empty string if it is."""
        placing = "" if self._placement.ready else "Placement cannot use etcd."
        return self._jobs.health.trouble or placing

    async def run(self) -> None:
        """Returns after `stop`, having handed its work over. Cancelling it hands no jobs over.

        Run it under `supervise`, which stops it if one of its loops fails.
        """
        tasks = Tasks()
        services = [
            tasks.spawn_critical(self._jobs.run(), "jobs"),
            tasks.spawn_critical(self._placement.run(), "placement"),
        ]
        try:
            await self._stopping.wait()
        finally:
            # A service that has not ended by the deadline is cancelled again.
            while services := [service for service in services if service.cancel()]:
                await asyncio.wait(services, timeout=self._settings.stop_deadline)
        await self._jobs.leave()

    def stop(self) -> None:
        self._stopping.set()
