"""`perdure schedule`."""

from typing import Annotated

import typer

from perdure_cli import terminal
from perdure_cli.client import Client, Json, Target
from perdure_cli.groups import group
from perdure_cli.terminal import Format, Output, note, say, to_the_second
from perdure_cli.workflow import flags
from perdure_cli.workflow.flags import option

schedule = group("schedule", "Start workflows at set times.")

Name = Annotated[str, typer.Argument(metavar="NAME", help="The schedule's name.")]

_SHORT = {
    "NAME": "name",
    "STATUS": "status",
    "WORKFLOW": "workflow",
    "CRON": "cron",
    "NEXT RUN": "next",
    "LAST RUN": "last",
}
_WIDE = _SHORT | {"RUNS": "runs", "MISSED": "missed", "OVERLAPPED": "overlapped"}
_WIDE |= {"APP": "targetAppId", "LAST RUN ID": "lastId"}
_INPUT_CHARACTERS = 200


@schedule.command()
def create(
    *,
    name: Name,
    workflow: Annotated[str, option("--workflow -w", "NAME", "The workflow to start.")],
    cron: Annotated[
        str, option("--cron", "EXPR", "As in '0 9 * * MON-FRI', '@daily' or '@every 90m'.")
    ],
    time_zone: Annotated[
        str | None, option("--time-zone", "ZONE", "As in Europe/Berlin.  [default: UTC]")
    ] = None,
    payload: flags.Input = None,
    start_time: Annotated[
        str | None, option("--start-time -s", "DELAY|TIME", "The first run.", flags.future)
    ] = None,
    end_time: Annotated[
        str | None, option("--end-time", "DELAY|TIME", "No run is due after it.", flags.future)
    ] = None,
    repeats: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Stop after N runs.")
    ] = None,
    target_app_id: Annotated[
        str | None, option("--target-app-id", "APP", "Start the workflow in that app.")
    ] = None,
    skip_missed: Annotated[
        bool, typer.Option("--skip-missed", help="After an outage, run only the latest time.")
    ] = False,
    skip_overlap: Annotated[
        bool, typer.Option("--skip-overlap", help="Skip a run while the last is unfinished.")
    ] = False,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace a schedule that has this name.")
    ] = False,
    output: Output = Format.SHORT,
    target: Target,
) -> None:
    """Create a schedule, and show its next runs."""
    if time_zone and "TZ=" in cron:
        raise typer.BadParameter("--cron names a zone too. Give one.", param_hint="--time-zone")

    async def create_and_read(client: Client) -> Json:
        await client.post(
            "create-schedule",
            name=name,
            workflow=workflow,
            cron=f"CRON_TZ={time_zone} {cron}" if time_zone else cron,
            input=payload,
            startAt=start_time,
            endAt=end_time,
            repeats=repeats,
            targetAppId=target_app_id,
            skipMissed=skip_missed,
            skipOverlap=skip_overlap,
            overwrite=overwrite,
        )
        return await client.get("schedule", name=name, payloadLimit=0)

    _show(target.run(create_and_read), output)


@schedule.command("list")
def list_(*, output: Output = Format.SHORT, target: Target) -> None:
    """List the schedules by name. Also: ls."""

    async def read(client: Client) -> list[Json]:
        pages = client.pages("schedules", 0, payloadLimit=0)
        return [row async for page in pages for row in page["schedules"]]

    rows = target.run(read)
    if output in (Format.JSON, Format.YAML):
        terminal.print_document(rows, output)
        return
    if not rows:
        note("The app has no schedules. `perdure schedule create` adds one.")
        return
    terminal.print_table(_SHORT if output == Format.SHORT else _WIDE, list(map(_cells, rows)))
    for row in rows:
        if row["problem"]:
            note(f"{row['name']}: {row['problem']}")


@schedule.command()
def get(*, name: Name, output: Output = Format.SHORT, target: Target) -> None:
    """Show a schedule, its last run and its next ones."""
    _show(target.run(lambda client: client.get("schedule", name=name, payloadLimit=0)), output)


@schedule.command()
def trigger(*, name: Name, target: Target) -> None:
    """Start a run now, and print its ID. The next run stays as it is."""
    say(target.run(lambda client: client.post("trigger-schedule", name=name))["id"])


@schedule.command()
def pause(*, name: Name, target: Target) -> None:
    """Start no runs until the schedule is resumed."""
    target.run(lambda client: client.post("pause-schedule", name=name))
    say(f"Paused {name}.")


@schedule.command()
def resume(*, name: Name, target: Target) -> None:
    """Go on from now. The times that passed during the pause are not run."""
    target.run(lambda client: client.post("resume-schedule", name=name))
    say(f"Resumed {name}.")


@schedule.command()
def delete(*, name: Name, target: Target) -> None:
    """Delete a schedule. The runs that it has started go on."""
    target.run(lambda client: client.post("delete-schedule", name=name))
    say(f"Deleted {name}.")


def _cells(row: Json) -> Json:
    last = row["lastRun"]
    return row | {
        "next": terminal.relative(row["nextRuns"][0]) if row["nextRuns"] else None,
        "last": last and f"{terminal.relative(last['dueAt'])} {last['status'] or ''}".strip(),
        "lastId": last and last["id"],
    }


def _show(row: Json, form: Format) -> None:
    if form in (Format.JSON, Format.YAML):
        terminal.print_document(row, form)
        return
    last, payload = row["lastRun"], row["input"]
    skips = {"missed times": row["skipMissed"], "while the last is going": row["skipOverlap"]}
    lines = {
        "Name": row["name"],
        "Status": row["status"],
        "Problem": row["problem"],
        "Workflow": row["workflow"],
        "App": row["targetAppId"],
        "Cron": row["cron"],
        "Input": payload and terminal.clipped(payload["text"], _INPUT_CHARACTERS),
        "Ends": row["endAt"] and _moment(row["endAt"]),
        "Skips": ", and ".join(what for what, skipped in skips.items() if skipped),
        "Runs": f"{row['runs']} of {row['repeats']}" if row["repeats"] else str(row["runs"]),
        "Missed": row["missed"],
        "Overlapped": row["overlapped"],
        "Refused": row["refused"],
        "Last run": last and f"{last['id']} {last['status'] or ''}".strip(),
        "Undelivered": ", ".join(row["undelivered"]),
    }
    for label, value in lines.items():
        if value:
            say(f"{label + ':':13}{value}")
    for number, time in enumerate(row["nextRuns"]):
        say(f"{'' if number else 'Next runs:':13}{_moment(time)}")


def _moment(time: str) -> str:
    return f"{to_the_second(time)} ({terminal.relative(time)})"
