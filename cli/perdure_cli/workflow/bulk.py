"""Terminates, purges or retries many workflows at once.

The whole selection is listed before anything is changed, so the command ends however many
workflows start meanwhile. Each call names what was listed, so a reused ID is skipped.
"""

import asyncio
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import typer
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from perdure_cli.client import Client, Json, Refused
from perdure_cli.terminal import counted, note, say
from perdure_cli.workflow import listing
from perdure_cli.workflow.flags import Filters

_CONCURRENCY = 16
_UNANSWERED_IN_A_ROW = 32
"""After this many, the sidecar is assumed to be down and the rest are not tried."""
_SHOWN_IDS, _SHOWN_FAILURES = 3, 20
_OUTAGES = ("ERR_NO_ANSWER", "ERR_UNAVAILABLE")
_ALREADY_DONE = ("ERR_INSTANCE_FINISHED", "ERR_INSTANCE_ID_NOT_FOUND")
_FINISHED = {"ERR_INSTANCE_FINISHED": "already finished"}
_REASONS_TO_SKIP = _FINISHED | {
    "ERR_INSTANCE_ID_NOT_FOUND": "already gone",
    "ERR_INSTANCE_STATUS_CHANGED": "changed status since the listing",
    "ERR_INSTANCE_REPLACED": "started again since the listing; name by ID",
    "ERR_INSTANCE_NOT_FINISHED": "unfinished, or with an unfinished child; terminate, or --force",
}


class Action(NamedTuple):
    """What `terminate`, `purge` or `retry` asks `apply` to do to each selected workflow.

    `fields` are posted to the management API's `route`, and `done` is the verb for the summary.
    """

    route: str
    done: str
    statuses: Sequence[str]
    """What a filter that names no status selects."""
    fields: Mapping[str, object]


class _Chosen(NamedTuple):
    id: str
    created_at: str | None = None
    parent_id: str | None = None


@dataclass(slots=True)
class _Tally:
    done: set[str] = field(default_factory=set)
    children: int = 0
    skipped: dict[str, list[str]] = field(default_factory=dict)
    failed: list[tuple[str, Refused]] = field(default_factory=list)
    unanswered_in_a_row: int = 0


async def apply(
    client: Client, action: Action, selection: list[str] | Filters, dry_run: bool
) -> None:
    """Exits with status 1 unless every workflow was dealt with, or skipped for a reason."""
    if isinstance(selection, Filters):
        asked = {"status": ",".join(action.statuses)} | selection.parameters()
        pages = client.pages("instances", 0, details=dry_run, payloadLimit=200, **asked)
        rows = (row async for page in pages for row in page["instances"])
        if dry_run:
            return await _preview(client, action, [row async for row in rows][::-1])
        chosen = [_Chosen(row["id"], row["createdAt"], row["parentId"]) async for row in rows]
        fields, skip_reasons = {**action.fields, "status": asked["status"]}, _REASONS_TO_SKIP
    elif dry_run:
        named = [await client.get("instance", id=each) for each in selection]
        return await _preview(client, action, named)
    else:
        chosen, fields, skip_reasons = list(map(_Chosen, selection)), dict(action.fields), _FINISHED

    tally, console = _Tally(), Console(stderr=True)
    progress = Progress(
        *Progress.get_default_columns(),
        MofNCompleteColumn(),
        console=console,
        transient=True,
        disable=len(chosen) < 2 or not console.is_terminal,
    )
    bar = progress.add_task(action.route, total=len(chosen))

    async def work_through(queue: Iterable[_Chosen]) -> None:
        for each in queue:
            if tally.unanswered_in_a_row >= _UNANSWERED_IN_A_ROW:
                return
            code = ""
            try:
                reply = await client.post(
                    action.route, id=each.id, createdAt=each.created_at, **fields
                )
                tally.done.add(each.id)
                tally.children += max(reply.get("purged", 1) - 1, 0)
            except Refused as refusal:
                code = refusal.code
                if (
                    code in _ALREADY_DONE
                    and fields.get("recursive")
                    and each.parent_id in tally.done
                ):
                    tally.done.add(each.id)  # The action on its parent covered it.
                    tally.children = max(tally.children - 1, 0)
                elif code in skip_reasons:
                    tally.skipped.setdefault(skip_reasons[code], []).append(each.id)
                else:
                    tally.failed.append((each.id, refusal))
            tally.unanswered_in_a_row = tally.unanswered_in_a_row + 1 if code in _OUTAGES else 0
            progress.advance(bar)

    try:
        with progress:
            for queue in map(iter, _parents_first(chosen)):
                await asyncio.gather(*(work_through(queue) for _ in range(_CONCURRENCY)))
    finally:  # After Ctrl-C too, the user needs to know how far it got.
        _summarize(action, chosen, tally)
    if tally.failed:
        raise typer.Exit(1)
    return None


def _parents_first(chosen: list[_Chosen]) -> Iterator[list[_Chosen]]:
    """A parent that outlived its child would retry it, or run its code for a failure."""
    while chosen:
        ids = {each.id for each in chosen}
        roots = [each for each in chosen if each.parent_id not in ids]
        yield roots or chosen  # Reused IDs can make a cycle.
        chosen = [each for each in chosen if each.parent_id in ids] if roots else []


async def _preview(client: Client, action: Action, rows: Sequence[Json]) -> None:
    if rows:
        listing.print_short(rows, await client.get("overview"))
    children = ", with any children" if rows and action.fields.get("recursive") else ""
    note(f"Dry run: {counted(len(rows), 'workflow')} selected to {action.route}{children}.")


def _summarize(action: Action, chosen: Sequence[_Chosen], tally: _Tally) -> None:
    done = len(tally.done)
    what = chosen[0].id if len(chosen) == done == 1 else counted(done, "workflow")
    children = f" and {counted(tally.children, 'child workflow')}" if tally.children else ""
    if tally.done or not tally.failed:
        say(f"{action.done} {what}{children}.")
    for reason, ids in tally.skipped.items():
        more = ", ..." if len(ids) > _SHOWN_IDS else ""
        say(f"Skipped {len(ids):,} ({reason}): {', '.join(sorted(ids)[:_SHOWN_IDS])}{more}")
    for instance_id, refusal in tally.failed[:_SHOWN_FAILURES]:
        note(f"Error: could not {action.route} {instance_id}: {refusal}")
    if len(tally.failed) > _SHOWN_FAILURES:
        note(f"Error: {len(tally.failed) - _SHOWN_FAILURES:,} more failed.")
    settled = done + len(tally.failed) + sum(map(len, tally.skipped.values()))
    if left := len(chosen) - settled:
        note(f"Stopped with {left:,} to go. Run the command again to finish.")
