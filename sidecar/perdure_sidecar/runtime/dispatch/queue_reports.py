"""What rates and priorities are doing to the queues, for metrics, explanations and the API."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from perdure.limits import ACTIVITY, WORKFLOW
from perdure_sidecar.core.places import QueuePlace
from perdure_sidecar.core.policy import Rate
from perdure_sidecar.runtime.context import Context
from perdure_sidecar.runtime.dispatch.pool import WorkerPool
from perdure_sidecar.runtime.dispatch.queue import WorkQueue
from perdure_sidecar.runtime.dispatch.rates import TokenBucket
from perdure_sidecar.runtime.dispatch.workers import Work

PRIORITIES = range(1, 6)


class RateUse(NamedTuple):
    """One rate limit, and this sidecar's part in it, as the management API and metrics show it."""

    kind: str
    rate: Rate
    share_per_second: float
    waiting: int
    oldest_wait_seconds: float


class PriorityUse(NamedTuple):
    """The work that is queued at one priority in this sidecar, for the same readers."""

    kind: str
    priority: int
    waiting: int
    oldest_wait_seconds: float


def rate_uses(pool: WorkerPool, now: float) -> Iterator[RateUse]:
    for kind in (WORKFLOW, ACTIVITY):
        queue = pool.queue_of(kind)
        for bucket in queue.buckets.values():
            oldest = min((w.queued_at for w in queue.heads() if w.rate is bucket), default=now)
            figures = bucket.per_second, bucket.waiting, now - oldest
            yield RateUse(kind, bucket.rate, *figures)


def priority_uses(pool: WorkerPool, now: float) -> Iterator[PriorityUse]:
    for kind in (WORKFLOW, ACTIVITY):
        if (queue := pool.queue_of(kind)).has_priorities:
            waiting, heads = Counter(work.priority for work in queue), queue.heads()
            for priority in PRIORITIES:
                oldest = min((w.queued_at for w in heads if w.priority == priority), default=now)
                yield PriorityUse(kind, priority, waiting[priority], now - oldest)


def places_of(queue: WorkQueue, instance_id: str, now: float) -> dict[Work, QueuePlace]:
    """Of that instance's queued work. It supposes that nothing more urgent is going to arrive."""
    places, ahead = {}, Counter[TokenBucket | None]()
    tokens = {bucket: bucket.tokens() for bucket in queue.buckets.values()}
    for work in sorted(queue, key=lambda w: (w.priority, w.order)) if queue.policy else ():
        bucket = work.rate if work.rate and ahead[work.rate] >= tokens[work.rate] else None
        if work.instance_id == instance_id and (bucket or queue.has_priorities):
            pace = bucket.per_second if bucket else queue.pace(now)
            count = ahead[bucket] + 1 - (bucket.earned() if bucket else 0)
            places[work] = QueuePlace(
                priority=work.priority if queue.has_priorities else None,
                rate=bucket.rate if bucket else None,
                ahead=ahead[bucket],
                seconds=max(0, count) / pace if pace else None,
            )
        ahead.update({bucket, work.rate})
    return places


def measure(context: Context, pool: WorkerPool) -> None:
    metrics, now = context.metrics, context.clock.monotonic()
    for gauge in metrics.of_policies:
        gauge.clear()
    heads = [work for kind in (WORKFLOW, ACTIVITY) for work in pool.queue_of(kind).heads()]
    metrics.backlog_oldest.set(now - min((work.queued_at for work in heads), default=now))
    for use in rate_uses(pool, now):
        labels = use.kind, use.rate.glob
        metrics.rate_configured.set(use.rate.count / use.rate.per, *labels)
        metrics.rate_share.set(use.share_per_second, *labels)
        metrics.rate_waiting.set(use.waiting, *labels)
        metrics.rate_oldest.set(use.oldest_wait_seconds, *labels)
    for queued in priority_uses(pool, now):
        labels = queued.kind, str(queued.priority)
        metrics.priority_waiting.set(queued.waiting, *labels)
        metrics.priority_oldest.set(queued.oldest_wait_seconds, *labels)
