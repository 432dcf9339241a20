"""`perdure limits`."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated

import typer

from perdure_cli import terminal
from perdure_cli.client import Json, Target
from perdure_cli.groups import group
from perdure_cli.terminal import Format, Output, note

limits = group("limits", "Show the use of limits, and the workers, across an app's replicas.")

_LIMITS = {
    "KEY": "key",
    "LIMIT": "limit",
    "RUNNING": "running",
    "WAITING": "waiting",
    "OLDEST": "oldest",
}
_WAITERS = {"ID": "id", "ACTIVITY": "activity", "WAITING FOR": "waited"}
_WORKERS = {
    "REPLICA": "address",
    "VERSION": "version",
    "SHARDS": "shards",
    "WORKER": "userAgent",
    "TURNS": "turns",
    "ACTIVITIES": "activities",
    "PROBLEM": "problem",
}


@limits.command("list")
def list_limits(*, output: Output = Format.SHORT, target: Target) -> None:
    """List each concurrency limit, rate, maxRunning and priority, with how much waits for it."""
    use = target.run(lambda client: client.get("limits"))
    rows = [
        row | {"oldest": terminal.duration(row["oldestWaitSeconds"]) if row["waiting"] else None}
        for row in _limit_rows(use)
    ]
    _print(use, output, _LIMITS, rows, "The app has no limits.")


@limits.command()
def waiting(
    *,
    key: Annotated[str, typer.Argument(metavar="KEY", help="As `perdure limits list` shows it.")],
    output: Output = Format.SHORT,
    target: Target,
) -> None:
    """List the workflows that have waited longest behind one limit."""
    if not key:
        raise typer.BadParameter("It is empty. `perdure limits list` shows the keys.")
    use = target.run(lambda client: client.get("limits", behind=key))
    rows = [row | {"waited": terminal.duration(row["waitSeconds"])} for row in use["waiters"]]
    _print(use, output, _WAITERS, rows, "Nothing waits behind it.")


@limits.command()
def workers(*, output: Output = Format.SHORT, target: Target) -> None:
    """List the app's replicas and their workers."""
    use = target.run(lambda client: client.get("limits"))
    nobody = dict.fromkeys(("userAgent", "turns", "activities")) | {"problem": "no worker"}
    rows = [
        replica | (worker | {"problem": _problem_of(worker)} if worker else nobody)
        for replica in use["replicas"]
        for worker in replica["workers"] or [None]
    ]
    _print(use, output, _WORKERS, rows, "")


def _limit_rows(use: Json) -> Iterator[Json]:
    for row in use["limits"]:
        yield row | {"limit": row["effective"], "running": row["inFlight"]}
    for row in use["rateLimits"]:
        rate = f"{row['count']} per {terminal.duration(row['perSeconds'])}"
        yield row | {"limit": rate, "running": None}
    yield from use["maxRunning"]
    for row in use["priorities"]:
        if row["waiting"]:
            yield row | {"limit": None, "running": None}


def _problem_of(worker: Json) -> str:
    if not worker["answering"]:
        return "not answering"
    lacks = worker["lacksWorkflows"] + worker["lacksActivities"]
    return f"lacks {terminal.clipped(', '.join(lacks), 80)}" if lacks else ""


def _print(
    use: Json, form: Format, columns: Mapping[str, str], rows: Sequence[Json], if_empty: str
) -> None:
    if form in (Format.JSON, Format.YAML):
        terminal.print_document(use, form)
    elif rows:
        terminal.print_table(columns, rows)
    else:
        note(if_empty)
    for replica in use["unanswered"]:
        which = f"The replica at {replica['address']} is" if replica["address"] else "Replicas are"
        note(f"Warning: {which} left out. {replica['problem']}")
