"""The routes that change nothing. Any replica of an app gives the same answers, but for limits."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version

from perdure_sidecar.api.management import cursors, events, requests, views
from perdure_sidecar.api.management.views import Json
from perdure_sidecar.core import exports
from perdure_sidecar.core.errors import NoSuchInstance, NotFound, Unsupported
from perdure_sidecar.core.records import Section, Snapshot
from perdure_sidecar.core.schedule_ids import is_row
from perdure_sidecar.runtime.engine import Engine

_EVENTS_PER_PASS = 250
"""The event loop runs workflows between two passes."""


async def overview(engine: Engine, _: requests.Parameters) -> Json:
    inspector = engine.inspector()
    settings = inspector.settings()
    return {
        "appId": settings.policy.app_id,
        "namespace": settings.policy.namespace,
        "version": version("perdure"),
        "workers": inspector.worker_count(),
        "fastPath": settings.fast_path,
        "limits": [
            {
                "kind": use.kind,
                "name": use.name,
                "scope": use.scope,
                "configured": use.configured,
                "effective": use.effective,
                "inFlight": use.in_flight,
                "waiting": use.waiting,
                "oldestWaitSeconds": use.oldest_wait_seconds,
            }
            for use in inspector.limits()
        ],
        "rateLimits": [
            {
                "kind": use.kind,
                "name": use.rate.glob,
                "count": use.rate.count,
                "perSeconds": use.rate.per,
                "sharePerSecond": use.share_per_second,
                "waiting": use.waiting,
                "oldestWaitSeconds": use.oldest_wait_seconds,
            }
            for use in inspector.rate_limits()
        ],
        "priorities": [
            {
                "kind": use.kind,
                "priority": use.priority,
                "waiting": use.waiting,
                "oldestWaitSeconds": use.oldest_wait_seconds,
            }
            for use in inspector.priorities()
        ],
    }


async def instance(engine: Engine, asked: requests.OfInstance) -> Json:
    summary, entries = await existing(engine, asked.id, Section.DETAILS)
    return views.instance(summary, entries[Section.DETAILS], asked.payload_limit)


async def history(engine: Engine, asked: requests.OfHistory) -> Json:
    execution_id = (await existing(engine, asked.id)).summary.execution_id
    with _of_instance(asked.id):
        whole = (await engine.workflows().history(asked.id, restored=False)).events
    # It may have continued as new between the two reads.
    if start := next((e.executionStarted for e in whole if e.HasField("executionStarted")), None):
        execution_id = start.workflowInstance.executionId.value
    page, app_id = [], engine.inspector().settings().policy.app_id
    for event in events.described(whole, asked.start, asked.limit, asked.payload_limit, app_id):
        page.append(event)
        if len(page) % _EVENTS_PER_PASS == 0:
            await asyncio.sleep(0)
    return {"executionId": execution_id, "total": len(whole), "events": page}


async def export(engine: Engine, asked: requests.OfInstance) -> Json:
    status, found = await engine.inspector().export(asked.id)
    converted = []
    try:
        for event in found.events:
            converted.append(exports.as_json(event))
            if len(converted) % _EVENTS_PER_PASS == 0:
                await asyncio.sleep(0)
    except ValueError:
        raise Unsupported(
            f"Event {len(converted)} has a time outside the years 1 to 9999, which an export "
            "cannot hold. Leave this workflow out with a filter."
        ) from None
    return exports.document(found, converted) | {"status": status.name}


async def explain(engine: Engine, asked: requests.OfInstance) -> Json:
    with _of_instance(asked.id):
        return views.explanation(await engine.workflows().explain(asked.id))


async def reminders(engine: Engine, asked: requests.OfReminders) -> Json:
    after = cursors.reminder_before(asked.cursor) if asked.cursor else None
    if after and asked.id not in (None, after.instance_id):
        raise requests.malformed("The cursor belongs to another list. List again without it.")
    found = await engine.inspector().reminders(asked.id, after, asked.limit + 1)
    page = found[: asked.limit]
    return {
        "reminders": [views.reminder(job) for job in page if not is_row(job.key.instance_id)],
        "next": cursors.after_reminder(page[-1].key) if len(found) > len(page) else None,
    }


async def existing(engine: Engine, instance_id: str, *sections: Section) -> Snapshot:
    snapshot = await engine.inspector().snapshot(instance_id, sections)
    if snapshot is None:
        raise NoSuchInstance.named(instance_id)
    return snapshot


@contextmanager
def _of_instance(instance_id: str) -> Iterator[None]:
    try:
        yield
    except NotFound:
        raise NoSuchInstance.named(instance_id) from None
