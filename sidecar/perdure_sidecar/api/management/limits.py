"""The route for limits and workers, which adds up what each of the app's replicas reports."""

from collections.abc import Callable, Sequence
from heapq import nlargest

from pydantic import Field

from perdure.wire.peers_pb2 import ReplicaUse
from perdure_sidecar.api.errors import ApiError
from perdure_sidecar.api.management.requests import Parameters
from perdure_sidecar.api.management.views import Json
from perdure_sidecar.core.records import MAX_NAME_BYTES
from perdure_sidecar.runtime.commands import usage
from perdure_sidecar.runtime.engine import Engine


class OfLimits(Parameters):
    """The parameters of the `limits` route. `behind` is the `key` of one of its entries."""

    behind: str = Field("", max_length=2 * MAX_NAME_BYTES)


async def read(engine: Engine, asked: OfLimits) -> Json:
    return of_app(await engine.usage().of_app(asked.behind), asked.behind)


def of_app(replicas: Sequence[ReplicaUse], behind: str) -> Json:
    queues: dict[str, list[ReplicaUse.Queue]] = {}
    for replica in replicas:
        for queue in replica.queues:
            queues.setdefault(usage.key_of(queue), []).append(queue)
    if behind and behind not in queues:
        message = f"The app has no limit with the key {behind[:80]!r}. List the limits again."
        raise ApiError(404, "ERR_LIMIT_NOT_FOUND", message)

    def entries(view: Callable[[list[ReplicaUse.Queue]], Json], *types: str) -> list[Json]:
        return [_queue(parts) | view(parts) for parts in queues.values() if parts[0].type in types]

    waiters = (waiter for replica in replicas for waiter in replica.waiters)
    answered = [replica for replica in replicas if not replica.problem]
    return {
        "workers": sum(len(replica.workers) for replica in replicas),
        "limits": entries(_limit, usage.APP, usage.SIDECAR),
        "rateLimits": entries(_rate, usage.RATE),
        "maxRunning": entries(_max_running, usage.MAX_RUNNING),
        "priorities": entries(lambda parts: {"priority": int(parts[0].name)}, usage.PRIORITY),
        "replicas": [_replica(each) for each in sorted(answered, key=lambda each: each.address)],
        "unanswered": [
            {"address": replica.address or None, "problem": replica.problem}
            for replica in replicas
            if replica.problem
        ],
        "waiters": [
            {"id": each.instance_id, "activity": each.name or None, "waitSeconds": each.seconds}
            for each in nlargest(usage.MAX_WAITERS, waiters, key=lambda each: each.seconds)
        ],
    }


def _queue(parts: list[ReplicaUse.Queue]) -> Json:
    return {
        "key": usage.key_of(parts[0]),
        "kind": parts[0].kind,
        "name": parts[0].name,
        "waiting": sum(part.waiting for part in parts),
        "oldestWaitSeconds": max(part.oldest_wait_seconds for part in parts),
    }


def _limit(parts: list[ReplicaUse.Queue]) -> Json:
    in_flight = sum(part.in_flight for part in parts)
    if parts[0].type == usage.SIDECAR:
        effective = sum(part.effective for part in parts)
        full = any(part.in_flight >= part.effective for part in parts)
    else:  # A replica that has just started has not been told the effective limit.
        effective = max(part.effective for part in parts)
        full = in_flight >= effective
    return {
        "scope": parts[0].type,
        # While an edit spreads, a replica that has not seen a new limit reports 0.
        "configured": min((part.configured for part in parts if part.configured), default=0),
        "effective": effective,
        "inFlight": in_flight,
        "full": full,
    }


def _rate(parts: list[ReplicaUse.Queue]) -> Json:
    lowest = min(parts, key=lambda part: part.configured)
    return {"count": lowest.configured, "perSeconds": lowest.per_seconds}


def _max_running(parts: list[ReplicaUse.Queue]) -> Json:
    """One replica counts for the app. Two may during a handover, and they count the same."""
    counted = next((part for part in parts if part.HasField("in_flight")), None)
    return {
        "limit": (counted or parts[0]).configured,
        "running": counted.in_flight if counted else None,
        "waiting": counted.waiting if counted else None,
    }


def _replica(replica: ReplicaUse) -> Json:
    return {
        "address": replica.address or None,
        "version": replica.version,
        "shards": replica.shards,
        "workers": [
            {
                "id": worker.report.id,
                "userAgent": worker.report.user_agent,
                "turns": worker.turns,
                "activities": worker.activities,
                "answering": not worker.report.deaf,
                "lacksWorkflows": list(worker.report.lacks_workflows),
                "lacksActivities": list(worker.report.lacks_activities),
            }
            for worker in replica.workers
        ],
    }
