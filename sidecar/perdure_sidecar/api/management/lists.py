"""The routes that list and count instances."""

import asyncio
from collections.abc import Sequence

from perdure_sidecar.api.management import cursors, requests, views
from perdure_sidecar.api.management.views import Json
from perdure_sidecar.core.records import Section, Summary
from perdure_sidecar.runtime.commands.inspection import Inspector
from perdure_sidecar.runtime.engine import Engine
from perdure_sidecar.stores.protocol import Position

_READS_AT_ONCE = 8
"""A custom status is read along with the input and the output, which may be large."""
_PAGE_TEXT = 8 << 20
"""Characters of custom statuses and failures, past which a page ends early."""


async def counts(engine: Engine, _: requests.Parameters) -> Json:
    by_status, by_reason = dict.fromkeys(views.STATUSES, 0), dict[str, int]()
    for (status, number), count in (await engine.inspector().counts()).items():
        by_status[status.name] += count
        if reason := views.reason_of(number):
            by_reason[reason] = by_reason.get(reason, 0) + count
    return {"byStatus": by_status, "byStallReason": by_reason}


async def total(engine: Engine, asked: requests.Filters) -> Json:
    inspector = engine.inspector()
    if asked.cause is None:
        counted = await inspector.tally(asked.query(), None)
        return {"total": counted.get(None, 0), "exact": True, "cause": None}
    scan = inspector.failures(asked.query())
    found = [cause async for _, cause, key in scan if key == asked.cause]
    named = views.cause(found[0]) if found else None
    return {"total": len(found), "exact": scan.stopped_after is None, "cause": named}


async def instances(engine: Engine, asked: requests.OfInstances) -> Json:
    inspector, query = engine.inspector(), asked.query()

    async def row(summary: Summary) -> Json:
        if asked.details:
            return await detailed_row(inspector, summary, asked.payload_limit)
        return views.row(summary, {}, asked.payload_limit)

    found, go_on_after = await _matches(inspector, asked)
    page, rows, text = found[: asked.limit], list[Json](), 0
    while len(rows) < len(page) and text <= _PAGE_TEXT:
        more = await asyncio.gather(*map(row, page[len(rows) : len(rows) + _READS_AT_ONCE]))
        rows += more
        text += sum(map(_text_in, more))
    if len(found) > len(rows):
        go_on_after = query.position(page[len(rows) - 1])
    cursor = go_on_after and cursors.after_instance(*go_on_after, by_end=query.by_end)
    return {"instances": rows, "next": cursor}


async def detailed_row(inspector: Inspector, summary: Summary, payload_limit: int) -> Json:
    now = await inspector.snapshot(summary.instance_id, (Section.DETAILS,))
    if now and now.summary.execution_id == summary.execution_id:
        return views.row(summary, now.entries[Section.DETAILS], payload_limit)
    return views.row(summary, {}, payload_limit)


async def _matches(
    inspector: Inspector, asked: requests.OfInstances
) -> tuple[Sequence[Summary], Position | None]:
    """A page and one row more, which tells that there is another page.

    A search by cause may stop before it has found them, and then also returns where it stopped.
    """
    query = asked.query()
    after = cursors.instance_before(asked.cursor, by_end=query.by_end) if asked.cursor else None
    if asked.cause is None:
        return await inspector.newest(query, after, asked.limit + 1), None
    scan, found = inspector.failures(query, after), list[Summary]()
    async for row, _, key in scan:
        if key == asked.cause:
            found.append(row)
            if len(found) > asked.limit:
                break
    return found, scan.stopped_after


def _text_in(row: Json) -> int:
    custom = row["customStatus"]
    return len(row["failureMessage"] or "") + (len(custom["text"]) if custom else 0)
