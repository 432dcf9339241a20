"""The `stats` route: starts and ends over time, and failures and stalls grouped by cause."""

from collections import Counter
from dataclasses import replace

from perdure.instants import SECOND, Instant
from perdure_sidecar.api.management import requests, views
from perdure_sidecar.api.management.lists import detailed_row
from perdure_sidecar.api.management.views import Json
from perdure_sidecar.core.causes import Cause
from perdure_sidecar.core.records import Status, Summary
from perdure_sidecar.runtime.commands.inspection import Inspector
from perdure_sidecar.runtime.engine import Engine
from perdure_sidecar.stores.protocol import Intervals, Query

MAX_GROUPS = 50
_MOST_STEPS = 60
_STEP_SECONDS = (1, 5, 15, 30, 60, 120, 300, 600, 1800, *(3600 * n for n in (1, 3, 12, 24, 168)))
_ENDINGS = {
    "completed": frozenset({Status.COMPLETED}),
    "failed": frozenset({Status.FAILED}),
    "terminated": frozenset({Status.TERMINATED, Status.CANCELED}),
}


def intervals_of(now: Instant, seconds: float) -> Intervals:
    """They begin at a round time and cover the whole period. The last one is still going on."""
    length = SECOND * next(step for step in _STEP_SECONDS if seconds <= step * _MOST_STEPS)
    start = (now - round(seconds * SECOND)) // length * length
    return Intervals(start, length, (now - start) // length + 1)


async def stats(engine: Engine, asked: requests.OfStats) -> Json:
    inspector = engine.inspector()
    spans = intervals_of(inspector.now(), asked.period)
    first, last = spans.start, spans.last_instant
    started = Query(name=asked.name, created_from=first, created_to=last)
    ended = Query(name=asked.name, ended_from=first, ended_to=last, by_end=True)
    series = {"started": await inspector.tally(started, spans)}
    for label, statuses in _ENDINGS.items():
        series[label] = await inspector.tally(replace(ended, statuses=statuses), spans)
    failed = replace(ended, statuses=_ENDINGS["failed"])
    return {
        "from": views.time_of(first),
        "stepSeconds": spans.length // SECOND,
        "intervals": [
            {"from": views.time_of(first + number * spans.length)}
            | {label: counted.get(number, 0) for label, counted in series.items()}
            for number in range(spans.number)
        ],
        **await _stalls(inspector, asked),
        **await _failures(inspector, failed, asked.payload_limit),
    }


async def _failures(inspector: Inspector, query: Query, payload_limit: int) -> Json:
    scan = inspector.failures(query)
    counted = Counter[tuple[str, Cause]]()
    latest, earliest = dict[tuple[str, Cause], Summary](), dict[tuple[str, Cause], Instant]()
    async for row, cause, _ in scan:
        counted[row.name, cause] += 1
        latest.setdefault((row.name, cause), row)
        earliest[row.name, cause] = row.updated_at
    unread = Counter[str]()
    if scan.stopped_after:
        unread.update(await inspector.tally(query, "name"))
        for (name, _), count in counted.items():
            unread[name] -= count
    failed_since = {"status": "FAILED", "endedAfter": views.time_of(query.ended_from or 0)}
    groups = [
        {
            "name": name,
            **views.cause(cause),
            "count": count,
            "firstAt": views.time_of(earliest[name, cause]),
            "latest": await detailed_row(inspector, latest[name, cause], payload_limit),
            "filters": {"name": name, "cause": cause.key, **failed_since},
        }
        for (name, cause), count in counted.most_common(MAX_GROUPS)
    ]
    return {
        "failures": groups,
        "moreFailureGroups": len(counted) - len(groups),
        "unreadFailures": [
            {"name": name, "count": count, "filters": {"name": name, **failed_since}}
            for name, count in (+unread).most_common(MAX_GROUPS)
        ],
    }


async def _stalls(inspector: Inspector, asked: requests.OfStats) -> Json:
    stalled = Query(frozenset({Status.STALLED}), name=asked.name)
    counted = Counter[tuple[str, int]]()
    for _, reason in await inspector.counts(Status.STALLED):
        if reason is not None:
            by_name = await inspector.tally(replace(stalled, stall_reason=reason), "name")
            counted.update({(name, reason): count for name, count in by_name.items()})
    groups = []
    for (name, reason), count in counted.most_common(MAX_GROUPS):
        newest = await inspector.newest(replace(stalled, name=name, stall_reason=reason), None, 1)
        named = {"name": name, "stallReason": views.reason_of(reason)}
        groups.append(
            {
                **named,
                "count": count,
                "latest": views.row(newest[0], {}, asked.payload_limit) if newest else None,
                "filters": {**named, "status": "STALLED"},
            }
        )
    return {"stalls": groups, "moreStallGroups": len(counted) - len(groups)}
