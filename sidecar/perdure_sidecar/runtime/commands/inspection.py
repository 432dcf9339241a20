"""What operators can see of this sidecar and its app, beyond any one workflow."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from perdure.instants import Instant
from perdure.jobs import Job, JobKey, Jobs
from perdure_sidecar.core.records import Section, Snapshot, Status, Summary
from perdure_sidecar.runtime.context import Context
from perdure_sidecar.runtime.dispatch.permits import LimitUse, Permits
from perdure_sidecar.runtime.dispatch.pool import WorkerPool
from perdure_sidecar.runtime.dispatch.queue_reports import (
    PriorityUse,
    RateUse,
    priority_uses,
    rate_uses,
)
from perdure_sidecar.runtime.instances.reads import read_snapshot
from perdure_sidecar.runtime.settings import Settings
from perdure_sidecar.stores.protocol import Query


@dataclass(eq=False, repr=False)
class Inspector:
    """Answers the management and metadata APIs' questions, and changes nothing.

    Instances and reminders are the whole app's, so every replica gives the same answer. Workers
    and the use of limits are this sidecar's.
    """

    _context: Context
    _jobs: Jobs
    _pool: WorkerPool
    _permits: Permits

    def settings(self) -> Settings:
        return self._context.settings

    def worker_count(self) -> int:
        return len(self._pool.workers)

    def schedulers(self) -> Sequence[str]:
        return self._jobs.connected_addresses

    def limits(self) -> list[LimitUse]:
        return self._permits.overview()

    def rate_limits(self) -> list[RateUse]:
        self._permits.check_lease()
        return list(rate_uses(self._pool, self._context.clock.monotonic()))

    def priorities(self) -> list[PriorityUse]:
        return list(priority_uses(self._pool, self._context.clock.monotonic()))

    async def counts(self) -> Mapping[tuple[Status, int | None], int]:
        return await self._context.store.counts()

    async def newest(
        self, query: Query, after: tuple[Instant, str] | None, limit: int
    ) -> Sequence[Summary]:
        return await self._context.store.newest(query, after, limit)

    async def snapshot(self, instance_id: str, sections: Collection[Section]) -> Snapshot | None:
        return await read_snapshot(self._context.store, instance_id, sections)

    async def reminders(
        self, instance_id: str | None, after: JobKey | None, limit: int
    ) -> Sequence[Job]:
        return await self._jobs.held(instance_id, after, limit)
