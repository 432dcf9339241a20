"""`perdure workflow list`, in the columns and keys of `dapr workflow list`."""

import re
import shlex
from collections import Counter
from collections.abc import Sequence

from perdure_cli import terminal
from perdure_cli.client import Client, Json, Refused
from perdure_cli.terminal import Format
from perdure_cli.workflow.flags import Filters

TABLE_ROWS = 200
_SHORT_CELL, _WIDE_CELL = 40, 120
_SHORT = {
    "NAME": "name",
    "ID": "instanceID",
    "STATUS": "runtimeStatus",
    "CUSTOM STATUS": "customStatus",
    "AGE": "age",
}
_WIDE = {
    "NAMESPACE": "namespace",
    "APP ID": "appID",
    "NAME": "name",
    "INSTANCE ID": "instanceID",
    "CREATED": "created",
    "LAST UPDATE": "lastUpdate",
    "STATUS": "runtimeStatus",
    "CUSTOM STATUS": "customStatus",
    "FAILURE MESSAGE": "failureMessage",
}
_ENDED = {"ENDED": "ended"}
_REASON, _REMEDY = {"REASON": "stallReason"}, {"REMEDY": "stallRemedy"}
_SHOWN_REMEDIES = 10


async def show(
    client: Client, filters: Filters, limit: int | None, form: str, sort: str | None
) -> None:
    as_table = form in (Format.SHORT, Format.WIDE)
    most = TABLE_ROWS if limit is None and as_table else limit or 0
    asked = {"details": form != "ids", "payloadLimit": None if as_table else 0, "sort": sort}
    by_end = sort == "ended" or bool(filters.ended_after or filters.ended_before)
    rows, more = [], False
    async for page in client.pages("instances", most, **asked, **filters.parameters()):
        rows += page["instances"]
        more = page["next"] is not None
    rows.reverse()
    if form == "ids":
        for row in rows:
            terminal.say(row["id"])
        return
    app = await client.get("overview")
    if not as_table:
        terminal.print_document([_record(row, app) for row in rows], form)
    elif not rows:
        found = "match" if filters.parameters() else "are stored"
        terminal.note(f"No workflows of {app['appId']} {found}.")
    elif form == Format.WIDE:
        columns = _WIDE | _REASON | _REMEDY if filters.only_stalled() else _WIDE
        terminal.print_table(
            columns | _ENDED if by_end else columns, [_cells(row, app, _WIDE_CELL) for row in rows]
        )
    elif filters.only_stalled():
        terminal.print_table(_SHORT | _REASON, [_cells(row, app, _SHORT_CELL) for row in rows])
        _print_remedies(rows)
    elif by_end:
        terminal.print_table(_SHORT | _ENDED, [_cells(row, app, _SHORT_CELL) for row in rows])
    else:
        print_short(rows, app)
    if more and as_table:
        advice = " Add a filter, or --limit 0 for all." if limit is None else ""
        total = await _of_total(client, filters, sort)
        terminal.note(f"These are the newest {len(rows):,}{total}.{advice}")


async def _of_total(client: Client, filters: Filters, sort: str | None) -> str:
    try:
        counted = await client.get("total", sort=sort, **filters.parameters())
    except Refused:  # The first release cannot count, and the rows are right without it.
        return ""
    return f" of {counted['total']:,}" if counted["exact"] else ""


def print_short(rows: Sequence[Json], app: Json) -> None:
    terminal.print_table(_SHORT, [_cells(row, app, _SHORT_CELL) for row in rows])


def _print_remedies(rows: Sequence[Json]) -> None:
    """Prints each remedy once, since one bad release stalls many workflows in the same way."""
    counts = Counter((row["stallReason"], _remedy_for_any(row)) for row in rows)
    for (reason, remedy), count in counts.most_common(_SHOWN_REMEDIES):
        terminal.note("")
        terminal.note(f"{reason}, {terminal.counted(count, 'workflow')}: {remedy}")
    if len(counts) > _SHOWN_REMEDIES:
        terminal.note("There are more remedies. -o wide gives each workflow's own.")


def _remedy_for_any(row: Json) -> str:
    # A sidecar of an earlier release sends no remedy.
    remedy = row.get("stallRemedy") or "`perdure workflow explain ID` gives the remedy."
    own_id = re.escape(shlex.quote(row["id"]))
    return re.sub(rf"(`perdure workflow \S+) {own_id}(?=[ `])", r"\1 ID", remedy)


def _record(row: Json, app: Json) -> Json:
    return {
        "namespace": app["namespace"],
        "appID": app["appId"],
        "name": row["name"],
        "instanceID": row["id"],
        "created": terminal.to_the_second(row["createdAt"]),
        "lastUpdate": terminal.to_the_second(row["updatedAt"]),
        "ended": terminal.to_the_second(ended) if (ended := row.get("endedAt")) else None,
        "runtimeStatus": row["status"],
        "customStatus": row["customStatus"]["text"] if row["customStatus"] else "",
        "failureMessage": row["failureMessage"] or "",
        "parentID": row["parentId"],
        "stallReason": row["stallReason"],
        "stallRemedy": row.get("stallRemedy"),
    }


def _cells(row: Json, app: Json, characters: int) -> Json:
    cells = _record(row, app)
    for key in ("customStatus", "failureMessage"):
        cells[key] = terminal.clipped(cells[key], characters)
    return cells | {"age": terminal.duration(terminal.seconds_since(row["createdAt"]))}
