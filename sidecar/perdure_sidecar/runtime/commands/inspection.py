"""What operators can see of this sidecar and its app, beyond any one workflow."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from perdure.instants import Instant
from perdure.jobs import Job, JobKey, Jobs
from perdure.wire import taskhub_pb2 as pb
from perdure_sidecar.core import exports, tampering
from perdure_sidecar.core.envelopes import may_hold_one
from perdure_sidecar.core.errors import NoSuchInstance, WorkflowError
from perdure_sidecar.core.records import Section, Snapshot, Status, Summary
from perdure_sidecar.core.stalls import unreadable
from perdure_sidecar.runtime.commands.failures import Causes, Scan
from perdure_sidecar.runtime.context import Context
from perdure_sidecar.runtime.dispatch.permits import LimitUse, Permits
from perdure_sidecar.runtime.dispatch.pool import WorkerPool
from perdure_sidecar.runtime.dispatch.queue_reports import (
    PriorityUse,
    RateUse,
    priority_uses,
    rate_uses,
)
from perdure_sidecar.runtime.instances.reads import read_instance, read_snapshot
from perdure_sidecar.runtime.settings import Settings
from perdure_sidecar.stores.protocol import Grouping, Position, Query, Tally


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

    async def counts(self, only: Status | None = None) -> Mapping[tuple[Status, int | None], int]:
        return await self._context.store.counts(only)

    async def newest(
        self, query: Query, after: tuple[Instant, str] | None, limit: int
    ) -> Sequence[Summary]:
        return await self._context.store.newest(query, after, limit)

    async def tally(self, query: Query, by: Grouping) -> Tally:
        return await self._context.store.tally(query, by)

    def failures(self, query: Query, after: Position | None = None) -> Scan:
        return Scan(self._causes, query, after)

    @cached_property
    def _causes(self) -> Causes:
        return Causes(self._context)

    def now(self) -> Instant:
        return self._context.clock.now()

    async def snapshot(self, instance_id: str, sections: Collection[Section]) -> Snapshot | None:
        return await read_snapshot(self._context.store, instance_id, sections)

    async def export(self, instance_id: str) -> tuple[Status, exports.Export]:
        """The status and the history, with every payload restored. Raises `WorkflowError`."""
        instance = await read_instance(self._context.store, instance_id)
        if instance is None:
            raise NoSuchInstance.named(instance_id)
        tampering.check_readable(instance_id, instance.header)
        if instance.damage:
            raise WorkflowError(unreadable(instance.damage).description)
        export = exports.of_instance(self.settings().policy.app_id, instance)
        whole = pb.WorkflowRequest(pastEvents=export.events, propagatedHistory=export.propagated)
        if may_hold_one(whole.SerializeToString()):
            await self._context.payloads.restore(whole)
        propagated = None if export.propagated is None else whole.propagatedHistory
        export = export._replace(events=whole.pastEvents, propagated=propagated)
        return instance.summary.status, export

    async def reminders(
        self, instance_id: str | None, after: JobKey | None, limit: int
    ) -> Sequence[Job]:
        return await self._jobs.held(instance_id, after, limit)
