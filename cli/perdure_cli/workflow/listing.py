"""`perdure workflow list`, in the columns and keys of `dapr workflow list`."""

import re
import shlex
from collections import Counter
from collections.abc import Sequence

from perdure_cli import terminal
from perdure_cli.client import Client, Json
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
_REASON, _REMEDY = {"REASON": "stallReason"}, {"REMEDY": "stallRemedy"}
_SHOWN_REMEDIES = 10


async def show(client: Client, filters: Filters, limit: int | None, form: str) -> None:
    as_table = form in (Format.SHORT, Format.WIDE)
    most = TABLE_ROWS if limit is None and as_table else limit or 0
    asked = {"details": form != "ids", "payloadLimit": None if as_table else 0}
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
        terminal.print_table(columns, [_cells(row, app, _WIDE_CELL) for row in rows])
    elif filters.only_stalled():
        terminal.print_table(_SHORT | _REASON, [_cells(row, app, _SHORT_CELL) for row in rows])
        _print_remedies(rows)
    else:
        print_short(rows, app)
    if more and limit is None:
        terminal.note(f"These are the newest {most}. Add a filter, or --limit 0 for all.")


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
