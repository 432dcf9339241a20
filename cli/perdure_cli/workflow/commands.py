"""The commands and their flags, which are `dapr workflow`'s where it has them."""

from enum import StrEnum
from functools import partial
from typing import Annotated

import typer

from perdure_cli.client import Client, Target
from perdure_cli.groups import group
from perdure_cli.terminal import Format, Output, note, say, to_the_second
from perdure_cli.workflow import (
    bulk,
    explanation,
    export,
    flags,
    history,
    listing,
    overview,
    rerun,
    signatures,
)
from perdure_cli.workflow.endings import Ending
from perdure_cli.workflow.flags import Filters, option

workflow = group("workflow", "Find, explain and operate workflows. Also: wf.")


class ListFormat(StrEnum):
    """The values of `--output` for `list`: those of `Format`, and `ids` for one ID a line."""

    SHORT = "short"
    WIDE = "wide"
    YAML = "yaml"
    JSON = "json"
    IDS = "ids"


class Order(StrEnum):
    """The values of `--sort` for `list`."""

    CREATED = "created"
    ENDED = "ended"


@workflow.command()
def run(
    *,
    name: Annotated[str, typer.Argument(metavar="NAME", help="As the app registers it.")],
    instance_id: Annotated[
        str | None, option("--instance-id -i", "ID", "Its ID.  [default: a UUID]")
    ] = None,
    payload: flags.Input = None,
    start_time: Annotated[
        str | None, option("--start-time -s", "DELAY|TIME", "Start it later.", flags.future)
    ] = None,
    id_reuse: flags.IdReuse = None,
    target: Target,
) -> None:
    """Start a workflow, and print its ID."""

    async def start(client: Client) -> None:
        workers = (await client.get("overview"))["workers"]
        started = await client.post(
            "start", name=name, id=instance_id, input=payload, startAt=start_time, idReuse=id_reuse
        )
        say(started["id"])
        if start_time:
            note(f"It starts at {to_the_second(start_time)}.")
        elif not workers:
            note("It is stored, but this sidecar has no worker: it runs once the app has one.")

    target.run(start)


@workflow.command("list", cls=flags.Filtered)
def list_(
    *,
    filters: Filters,
    limit: Annotated[
        int | None,
        typer.Option(
            min=0,
            metavar="N",
            help=f"The newest N. 0 is all.  [default: {listing.TABLE_ROWS} in a table, or all]",
        ),
    ] = None,
    sort: Annotated[
        Order | None,
        typer.Option(help="Only finished ones have an end.  [default: ended, if filtered by it]"),
    ] = None,
    output: Annotated[
        ListFormat, typer.Option("--output", "-o", help="The form of the output.")
    ] = ListFormat.SHORT,
    _database: flags.Database = None,
    target: Target,
) -> None:
    """List workflows, the newest last. Also: ls."""
    target.run(partial(listing.show, filters=filters, limit=limit, form=output, sort=sort))


@workflow.command("overview")
def overview_(
    *,
    period: Annotated[str, option("--period", "AGE", "How far back to look.")] = "1h",
    name: Annotated[str | None, option("--filter-name -w", "NAME", "Only this workflow.")] = None,
    output: Output = Format.SHORT,
    target: Target,
) -> None:
    """Show what has started and ended lately, and group failures and stalls by cause."""
    target.run(partial(overview.show, period=period, name=name, form=output))


@workflow.command("history")
def history_(*, instance_id: flags.Id, output: Output = Format.SHORT, target: Target) -> None:
    """Show the events of a workflow's current execution."""
    target.run(partial(history.show, instance_id=instance_id, form=output))


@workflow.command("export", cls=flags.Filtered)
def export_(
    *,
    filters: Filters,
    limit: Annotated[int, typer.Option(min=0, metavar="N", help="The newest N. 0 is all.")] = 0,
    target: Target,
) -> None:
    """Print whole histories, with their payloads, for `perdure replay`."""
    target.run(partial(export.write, filters=filters, limit=limit))


@workflow.command()
def explain(*, instance_id: flags.Id, output: Output = Format.SHORT, target: Target) -> None:
    """Say what a workflow waits for, and what to do about it."""
    target.run(partial(explanation.show, target=target, instance_id=instance_id, form=output))


@workflow.command()
def raise_event(
    *,
    instance_id: Annotated[str, typer.Argument(metavar="ID/EVENT", help="As in order-1/approved.")],
    event: Annotated[
        str | None, typer.Argument(metavar="EVENT", help="The name on its own, if it has a slash.")
    ] = None,
    payload: flags.Input = None,
    or_start: Annotated[
        str | None,
        option("--or-start", "NAME", "First start this workflow, unless the ID is live."),
    ] = None,
    start_input: flags.StartInput = None,
    id_reuse: flags.IdReuse = None,
    target: Target,
) -> None:
    """Send an event to a workflow."""
    if or_start is None and (start_input is not None or id_reuse):
        hint = "--start-input and --id-reuse"
        raise typer.BadParameter("they are for a start. Give --or-start too.", param_hint=hint)
    if event is None:
        instance_id, _, event = instance_id.rpartition("/")
    if not (instance_id and event):
        raise typer.BadParameter("give both, as in order-1/approved.", param_hint="ID/EVENT")

    async def send(client: Client) -> None:
        start = {"orStart": or_start, "startInput": start_input, "idReuse": id_reuse}
        reply = await client.post("raise-event", id=instance_id, name=event, input=payload, **start)
        if reply.get("started"):
            say(f"Started {or_start} as {instance_id}.")
        say(f"Raised {event} for {instance_id}.")
        if event != event.strip():
            note(f"Warning: {event!r} has a space around it, so it is not {event.strip()!r}.")

    target.run(send)


@workflow.command()
def suspend(*, instance_id: flags.Id, reason: flags.Reason = None, target: Target) -> None:
    """Pause a workflow. Its events and results are kept."""
    target.run(lambda client: client.post("suspend", id=instance_id, reason=reason))
    say(f"Suspended {instance_id}.")


@workflow.command()
def resume(*, instance_id: flags.Id, reason: flags.Reason = None, target: Target) -> None:
    """Let a suspended workflow go on."""
    target.run(lambda client: client.post("resume", id=instance_id, reason=reason))
    say(f"Resumed {instance_id}.")


@workflow.command(cls=flags.Filtered)
def retry(
    *,
    ids: flags.Ids = None,
    everything: flags.All = False,
    filters: Filters,
    dry_run: flags.DryRun = False,
    target: Target,
) -> None:
    """Try stalled workflows again now, by ID or by filter."""
    action = bulk.Action("retry", "Retried", ("STALLED",), {})
    selection = _selection(ids, everything, filters)
    target.run(partial(bulk.apply, action=action, selection=selection, dry_run=dry_run))


@workflow.command(cls=flags.Filtered)
def verify(
    *, ids: flags.Ids = None, everything: flags.All = False, filters: Filters, target: Target
) -> None:
    """Check that what is stored matches its signature, by ID or by filter."""
    target.run(partial(signatures.verify, selection=_selection(ids, everything, filters)))


@workflow.command()
def sign(
    *,
    ids: Annotated[list[str] | None, typer.Argument(metavar="ID", help="Only these.")] = None,
    everything: Annotated[bool, typer.Option("--all", help="All that the app has stored.")] = False,
    dry_run: flags.DryRun = False,
    target: Target,
) -> None:
    """Sign, as it is now, what was stored before signing was turned on."""
    if bool(ids) == everything:
        raise typer.BadParameter("give either IDs or --all.")
    target.run(partial(signatures.sign, ids=ids, dry_run=dry_run))


@workflow.command()
def resolve(
    *,
    instance_id: flags.Id,
    task: Annotated[
        int,
        typer.Option(
            min=0, max=2**31 - 1, metavar="N", help="Its task ID: see `explain` or `history`."
        ),
    ],
    output: Annotated[
        str | None, option("--output -o", "JSON", "Complete it with this.", flags.json_text)
    ] = None,
    error: Annotated[str | None, option("--error", "TEXT", "Fail it with this message.")] = None,
    target: Target,
) -> None:
    """Give an open activity its outcome by hand, and free its slot."""
    if (output is None) == (error is None):
        raise typer.BadParameter("give exactly one of them.", param_hint="--output or --error")
    target.run(
        lambda client: client.post("resolve", id=instance_id, task=task, output=output, error=error)
    )
    say(f"Resolved task {task} of {instance_id}.")


@workflow.command(cls=flags.Filtered)
def terminate(
    *,
    ids: flags.Ids = None,
    output: Annotated[
        str | None, option("--output -o", "JSON", "The workflow's output.", flags.json_text)
    ] = None,
    everything: flags.All = False,
    filters: Filters,
    recursive: flags.Recursive = True,
    dry_run: flags.DryRun = False,
    target: Target,
) -> None:
    """End workflows, by ID or by filter."""
    fields = {"output": output, "recursive": recursive}
    announce = Ending("terminate", recursive).announce
    action = bulk.Action("terminate", "Terminated", flags.UNFINISHED, fields, announce)
    selection = _selection(ids, everything, filters)
    target.run(partial(bulk.apply, action=action, selection=selection, dry_run=dry_run))


@workflow.command("rerun", cls=flags.Filtered)
def rerun_(
    *,
    instance_id: Annotated[
        str | None, typer.Argument(metavar="ID", help="In place of filters.")
    ] = None,
    event_id: Annotated[
        int | None,
        typer.Option(
            "--event-id", "-e", min=0, metavar="N", help="Where from: see `history`.  [default: 0]"
        ),
    ] = None,
    from_failure: Annotated[
        bool, typer.Option("--from-failure", help="From the step that failed, as with filters.")
    ] = False,
    new_instance_id: Annotated[
        str | None, option("--new-instance-id", "ID", "The new one's ID.  [default: a UUID]")
    ] = None,
    payload: flags.Input = None,
    everything: flags.All = False,
    filters: Filters,
    include_risky: Annotated[
        bool, typer.Option("--include-risky", help="Also those that may do a step twice.")
    ] = False,
    include_reruns: Annotated[
        bool, typer.Option("--include-reruns", help="Also those that are reruns themselves.")
    ] = False,
    dry_run: flags.DryRun = False,
    target: Target,
) -> None:
    """Run a finished workflow again and print the new ID, or rerun failed ones by filter."""
    selection = _selection(None if instance_id is None else [instance_id], everything, filters)
    if instance_id is not None:
        if from_failure and event_id is not None:
            raise typer.BadParameter("give only one.", param_hint="--event-id and --from-failure")
        start = None if from_failure else event_id or 0
        target.run(rerun.One(instance_id, start, new_instance_id, payload, dry_run).run)
        return
    if (event_id, new_instance_id, payload) != (None, None, None):
        hint = "--event-id, --new-instance-id and --input"
        raise typer.BadParameter("they are for one workflow. Give its ID.", param_hint=hint)
    if filters.status not in (None, "FAILED"):
        message = "only failed workflows are rerun by filter. Rerun another by its ID."
        raise typer.BadParameter(message, param_hint="--filter-status")
    plan = rerun.Many(include_risky, include_reruns).plan
    action = bulk.Action("rerun", "Reran", ("FAILED",), {"once": True}, plan)
    target.run(partial(bulk.apply, action=action, selection=selection, dry_run=dry_run))


@workflow.command(cls=flags.Filtered)
def purge(
    *,
    ids: flags.Ids = None,
    everything: flags.All = False,
    filters: Filters,
    force: Annotated[bool, typer.Option("--force", help="Even if it has not finished.")] = False,
    recursive: flags.Recursive = True,
    dry_run: flags.DryRun = False,
    _database: flags.Database = None,
    target: Target,
) -> None:
    """Delete finished workflows for good, by ID or by filter."""
    statuses = ("STALLED",) if filters.stall_reason else flags.FINISHED
    fields, announce = (
        {"force": force, "recursive": recursive},
        Ending("purge", recursive, force).announce,
    )
    action = bulk.Action("purge", "Purged", statuses, fields, announce)
    selection = _selection(ids, everything, filters)
    target.run(partial(bulk.apply, action=action, selection=selection, dry_run=dry_run))


def _selection(ids: list[str] | None, everything: bool, filters: Filters) -> list[str] | Filters:
    if bool(ids) == bool(everything or filters.parameters()):
        raise typer.BadParameter(
            "give either IDs, or else --all or filters such as --filter-name.", param_hint="ID"
        )
    return list(dict.fromkeys(ids)) if ids else filters
