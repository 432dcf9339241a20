"""`perdure reminders`."""

from typing import Annotated

import typer

from perdure_cli import terminal
from perdure_cli.client import Client, Json, Target
from perdure_cli.groups import group
from perdure_cli.terminal import Format, Output

reminders = group("reminders", "See what the scheduler holds for an app.")

_TABLE_ROWS = 200
_SHORT = {"INSTANCE": "instanceId", "NAME": "name", "DUE": "due", "EVERY": "every"}
_WIDE = _SHORT | {"DUE AT": "dueAt", "EXECUTION": "executionId"}


@reminders.command("list")
def list_(
    *,
    instance_id: Annotated[
        str | None, typer.Argument(metavar="ID", help="Only this workflow's.")
    ] = None,
    limit: Annotated[
        int | None,
        typer.Option(
            min=0,
            metavar="N",
            help=f"At most N. 0 is all.  [default: {_TABLE_ROWS} in a table, or all]",
        ),
    ] = None,
    output: Output = Format.SHORT,
    target: Target,
) -> None:
    """List reminders, the soonest first. Also: ls."""
    as_table = output in (Format.SHORT, Format.WIDE)
    most = _TABLE_ROWS if limit is None and as_table else limit or 0

    async def read(client: Client) -> list[Json]:
        return [page async for page in client.pages("reminders", most, id=instance_id)]

    pages = target.run(read)
    rows = sorted((row for page in pages for row in page["reminders"]), key=lambda r: r["dueAt"])
    if not as_table:
        terminal.print_document(rows, output)
    elif rows:
        terminal.print_table(_SHORT if output == Format.SHORT else _WIDE, list(map(_cells, rows)))
    else:
        terminal.note("The scheduler holds no reminders for it.")
    if as_table and (instance_id or not rows or any(r["name"] == "next-alarm" for r in rows)):
        terminal.note(
            "A timer, a scheduled start or a retention has a reminder only in its last two minutes."
            " `perdure workflow explain ID` shows what a workflow waits for."
        )
    if pages[-1]["next"]:
        terminal.note("There are more, and some may be due sooner. Give an ID, or --limit 0.")


def _cells(row: Json) -> Json:
    period, late = row["periodSeconds"], terminal.seconds_since(row["dueAt"])
    # What is stored of a repeating reminder is its first tick.
    due = f"in {terminal.duration(-late % period)}" if period and late > 0 else None
    return row | {
        "due": due or terminal.relative(row["dueAt"]),
        "every": period and terminal.duration(period),
        "dueAt": terminal.to_the_second(row["dueAt"]),
    }
