"""Terminates, purges, retries or reruns many workflows at once.

The whole selection is listed before anything is changed, so the command ends however many
workflows start meanwhile. Each call names what was listed, so a reused ID is skipped.
"""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from types import MappingProxyType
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
ALREADY_RERUN = "already rerun"
_REASONS_TO_SKIP = _FINISHED | {
    "ERR_ALREADY_RERUN": ALREADY_RERUN,
    "ERR_INSTANCE_ID_NOT_FOUND": "already gone",
    "ERR_INSTANCE_STATUS_CHANGED": "changed status since the listing",
    "ERR_INSTANCE_REPLACED": "started again since the listing; name by ID",
    "ERR_INSTANCE_NOT_FINISHED": "unfinished, or with an unfinished child; terminate, or --force",
}


class Chosen(NamedTuple):
    """One selected workflow. An action's `prepare` can give it fields, or a reason to skip it."""

    id: str
    created_at: str | None = None
    parent_id: str | None = None
    fields: Mapping[str, object] = MappingProxyType({})
    skip: str | None = None


class Action(NamedTuple):
    """What a command asks `apply` to do to each selected workflow.

    `fields` are posted to the management API's `route`, and `done` is the verb for the summary.
    """

    route: str
    done: str
    statuses: Sequence[str]
    """What a filter that names no status selects."""
    fields: Mapping[str, object]
    prepare: Callable[[Client, list[Chosen]], Awaitable[list[Chosen]]] | None = None
    """Says what the action will do, before it does so or in a dry run."""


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
        chosen = [_chosen(row) async for row in rows]
        fields, skip_reasons = {**action.fields, "status": asked["status"]}, _REASONS_TO_SKIP
    elif dry_run:
        named = [await client.get("instance", id=each) for each in selection]
        return await _preview(client, action, named)
    else:
        chosen, fields, skip_reasons = list(map(Chosen, selection)), dict(action.fields), _FINISHED

    if action.prepare:
        chosen = await action.prepare(client, chosen)
    tally, console = _Tally(skipped=_skipped(chosen)), Console(stderr=True)
    wanted = [each for each in chosen if each.skip is None]
    progress = Progress(
        *Progress.get_default_columns(),
        MofNCompleteColumn(),
        console=console,
        transient=True,
        disable=len(chosen) < 2 or not console.is_terminal,
    )
    bar = progress.add_task(action.route, total=len(wanted))

    async def work_through(queue: Iterable[Chosen]) -> None:
        for each in queue:
            if tally.unanswered_in_a_row >= _UNANSWERED_IN_A_ROW:
                return
            code = ""
            try:
                reply = await client.post(
                    action.route, id=each.id, createdAt=each.created_at, **fields, **each.fields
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
            for queue in map(iter, _parents_first(wanted)):
                await asyncio.gather(*(work_through(queue) for _ in range(_CONCURRENCY)))
    finally:  # After Ctrl-C too, the user needs to know how far it got.
        _summarize(action, chosen, tally)
    if tally.failed:
        raise typer.Exit(1)
    return None


async def read_each(client: Client, route: str, chosen: Sequence[Chosen]) -> list[Json | Refused]:
    """Reads the route for each of them, and gives up on the rest if the sidecar is down."""
    answers: dict[str, Json | Refused] = {}
    queue, outage = iter(chosen), None

    async def work_through() -> None:
        nonlocal outage
        for each in queue:
            try:
                answers[each.id] = outage or await client.get(route, id=each.id)
            except Refused as refusal:
                answers[each.id] = refusal
                outage = refusal if refusal.code == "ERR_NO_ANSWER" else outage

    await asyncio.gather(*(work_through() for _ in range(_CONCURRENCY)))
    return [answers[each.id] for each in chosen]


def some_of(ids: Iterable[str]) -> str:
    ordered = sorted(ids)
    return ", ".join(ordered[:_SHOWN_IDS]) + (", ..." if ordered[_SHOWN_IDS:] else "")


def _chosen(row: Json) -> Chosen:
    return Chosen(row["id"], row["createdAt"], row["parentId"])


def _skipped(chosen: Iterable[Chosen]) -> dict[str, list[str]]:
    by_reason: dict[str, list[str]] = {}
    for each in chosen:
        if each.skip is not None:
            by_reason.setdefault(each.skip, []).append(each.id)
    return by_reason


def _parents_first(chosen: list[Chosen]) -> Iterator[list[Chosen]]:
    """A parent that outlived its child would retry it, or run its code for a failure."""
    while chosen:
        ids = {each.id for each in chosen}
        roots = [each for each in chosen if each.parent_id not in ids]
        yield roots or chosen  # Reused IDs can make a cycle.
        chosen = [each for each in chosen if each.parent_id in ids] if roots else []


async def _preview(client: Client, action: Action, rows: Sequence[Json]) -> None:
    if rows:
        listing.print_short(rows, await client.get("overview"))
    note(f"Dry run: {counted(len(rows), 'workflow')} selected to {action.route}.")
    if action.prepare:
        for reason, ids in _skipped(await action.prepare(client, list(map(_chosen, rows)))).items():
            note(f"It skips {len(ids):,} ({reason}): {some_of(ids)}")


def _summarize(action: Action, chosen: Sequence[Chosen], tally: _Tally) -> None:
    done = len(tally.done)
    what = chosen[0].id if len(chosen) == done == 1 else counted(done, "workflow")
    children = f" and {counted(tally.children, 'child workflow')}" if tally.children else ""
    if tally.done or not tally.failed:
        say(f"{action.done} {what}{children}.")
    for reason, ids in tally.skipped.items():
        say(f"Skipped {len(ids):,} ({reason}): {some_of(ids)}")
    for instance_id, refusal in tally.failed[:_SHOWN_FAILURES]:
        note(f"Error: could not {action.route} {instance_id}: {refusal}")
    if len(tally.failed) > _SHOWN_FAILURES:
        note(f"Error: {len(tally.failed) - _SHOWN_FAILURES:,} more failed.")
    settled = done + len(tally.failed) + sum(map(len, tally.skipped.values()))
    if left := len(chosen) - settled:
        note(f"Stopped with {left:,} to go. Run the command again to finish.")
