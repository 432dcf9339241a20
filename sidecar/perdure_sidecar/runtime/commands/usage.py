"""What this sidecar's workers are doing and what waits behind its limits, for operators."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from heapq import nsmallest
from importlib.metadata import version
from operator import attrgetter

from perdure.instants import seconds_between
from perdure.limits import ACTIVITY, WORKFLOW
from perdure.wire.peers_pb2 import ReplicaUse
from perdure_sidecar.runtime.context import Context
from perdure_sidecar.runtime.dispatch.permits import Permits
from perdure_sidecar.runtime.dispatch.pool import WorkerPool
from perdure_sidecar.runtime.dispatch.queue_reports import priority_uses, rate_uses
from perdure_sidecar.runtime.dispatch.workers import Work, Worker
from perdure_sidecar.runtime.peers import Peers
from perdure_sidecar.runtime.slots.service import Slots

MAX_WAITERS = 100
APP, SIDECAR, RATE, PRIORITY, MAX_RUNNING = "app", "sidecar", "rate", "priority", "maxRunning"
"""The types of queue. The first two are the scopes of a concurrency limit."""


def key_of(queue: ReplicaUse.Queue) -> str:
    """Names the same queue on every replica."""
    return f"{queue.type}/{queue.kind}/{queue.name}"


@dataclass(eq=False, repr=False)
class Usage:
    """Reports this sidecar's workers and queues, and gathers the other replicas' reports.

    The management API asks about the whole app, and `cluster/` about this sidecar. It changes
    nothing, and works only when it is asked.
    """

    _context: Context
    _pool: WorkerPool
    _permits: Permits
    _slots: Slots
    _peers: Peers

    async def of_app(self, behind: str) -> list[ReplicaUse]:
        """One for each replica, this one first."""
        return await self._peers.with_other_uses(self.own(behind), behind)

    def own(self, behind: str) -> ReplicaUse:
        """`behind` is the key of a queue whose oldest work is to be listed, or empty."""
        use = ReplicaUse(
            version=_version(),
            shards=len(self._context.shards),
            workers=map(_worker, self._pool.workers),
            queues=[*self._queues(), *self._max_running()],
        )
        if queue := next((each for each in use.queues if key_of(each) == behind), None):
            use.waiters.extend(self._waiters(queue))
        return use

    def _queues(self) -> Iterator[ReplicaUse.Queue]:
        now = self._context.clock.monotonic()
        for limit in self._permits.overview():
            fields = limit._asdict()
            yield ReplicaUse.Queue(type=fields.pop("scope"), **fields)
        for rate in rate_uses(self._pool, now):
            yield ReplicaUse.Queue(
                type=RATE,
                kind=rate.kind,
                name=rate.rate.glob,
                configured=rate.rate.count,
                per_seconds=rate.rate.per,
                waiting=rate.waiting,
                oldest_wait_seconds=rate.oldest_wait_seconds,
            )
        for queued in priority_uses(self._pool, now):
            fields = queued._asdict()
            yield ReplicaUse.Queue(type=PRIORITY, name=str(fields.pop("priority")), **fields)

    def _max_running(self) -> Iterator[ReplicaUse.Queue]:
        now, queues = self._context.clock.now(), dict[str, ReplicaUse.Queue]()
        for entry in self._context.settings.policy.workflow_policies:
            if (limit := entry.max_running) and limit.glob not in queues:
                queue = queues[limit.glob] = ReplicaUse.Queue(
                    type=MAX_RUNNING, kind=WORKFLOW, name=limit.glob, configured=limit.limit
                )
                if allocator := self._slots.allocator_of(limit.glob):
                    queue.in_flight, queue.waiting = len(allocator.holders), len(allocator.queue)
                    for oldest in allocator.queue.oldest[:1]:
                        queue.oldest_wait_seconds = max(0, seconds_between(oldest.created_at, now))
                yield queue

    def _waiters(self, queue: ReplicaUse.Queue) -> Iterator[ReplicaUse.Waiter]:
        clock = self._context.clock
        if queue.type != MAX_RUNNING:
            for work in nsmallest(MAX_WAITERS, self._work_in(queue), key=attrgetter("queued_at")):
                name = work.name if queue.kind == ACTIVITY else ""
                seconds = clock.monotonic() - work.queued_at
                yield ReplicaUse.Waiter(instance_id=work.instance_id, name=name, seconds=seconds)
        elif allocator := self._slots.allocator_of(queue.name):
            for ticket in allocator.queue.oldest[:MAX_WAITERS]:
                seconds = max(0, seconds_between(ticket.created_at, clock.now()))
                yield ReplicaUse.Waiter(instance_id=ticket.instance_id, seconds=seconds)

    def _work_in(self, queue: ReplicaUse.Queue) -> Iterable[Work]:
        queued, name = self._pool.queue_of(queue.kind), queue.name
        if queue.type == RATE:
            return (work for work in queued if work.rate is queued.buckets[name])
        if queue.type == PRIORITY:
            return (work for work in queued if work.priority == int(name))
        return (work for work in queued if name in ("", work.name))


def _worker(worker: Worker) -> ReplicaUse.Worker:
    return ReplicaUse.Worker(
        report=worker.report(), turns=worker.turns, activities=worker.activities
    )


@cache
def _version() -> str:
    return version("perdure")
