"""The commands and their flags, which are `dapr workflow`'s where it has them."""

from enum import StrEnum
from functools import partial
from typing import Annotated

import typer

from perdure_cli.client import Client, Target
from perdure_cli.connect.target import Address, AppId, Kubernetes, Namespace
from perdure_cli.groups import group
from perdure_cli.terminal import Format, note, say, to_the_second
from perdure_cli.workflow import bulk, explanation, flags, history, listing
from perdure_cli.workflow.flags import Filters, option

workflow = group("workflow", "Find, explain and operate workflows. Also: wf.")

Output = Annotated[Format, typer.Option("--output", "-o", help="The form of the output.")]


class ListFormat(StrEnum):
    """The values of `--output` for `list`: those of `Format`, and `ids` for one ID a line."""

    SHORT = "short"
    WIDE = "wide"
    YAML = "yaml"
    JSON = "json"
    IDS = "ids"


@workflow.command()
def run(
    name: Annotated[str, typer.Argument(metavar="NAME", help="As the app registers it.")],
    instance_id: Annotated[
        str | None, option("--instance-id -i", "ID", "Its ID.  [default: a UUID]")
    ] = None,
    payload: flags.Input = None,
    start_time: Annotated[
        str | None, option("--start-time -s", "DELAY|TIME", "Start it later.", flags.future)
    ] = None,
    address: Address = None,
    kubernetes: Kubernetes = False,
    namespace: Namespace = None,
    app_id: AppId = None,
) -> None:
    """Start a workflow, and print its ID."""

    async def start(client: Client) -> None:
        workers = (await client.get("overview"))["workers"]
        started = await client.post(
            "start", name=name, id=instance_id, input=payload, startAt=start_time
        )
        say(started["id"])
        if start_time:
            note(f"It starts at {to_the_second(start_time)}.")
        elif not workers:
            note("It is stored, but this sidecar has no worker: it runs once the app has one.")

    Target(address, kubernetes, namespace, app_id).run(start)


@workflow.command("list", cls=flags.Filtered)
def list_(
    name: flags.Name = None,
    status: flags.Status = None,
    max_age: flags.MaxAge = None,
    min_age: flags.OlderThan = None,
    id_prefix: flags.IdPrefix = None,
    parent: flags.Parent = None,
    stall_reason: flags.StallReason = None,
    limit: Annotated[
        int | None,
        typer.Option(
            min=0,
            metavar="N",
            help=f"The newest N. 0 is all.  [default: {listing.TABLE_ROWS} in a table, or all]",
        ),
    ] = None,
    output: Annotated[
        ListFormat, typer.Option("--output", "-o", help="The form of the output.")
    ] = ListFormat.SHORT,
    _database: flags.Database = None,
    address: Address = None,
    kubernetes: Kubernetes = False,
    namespace: Namespace = None,
    app_id: AppId = None,
) -> None:
    """List workflows, the newest last. Also: ls."""
    filters = Filters(name, status, max_age, min_age, id_prefix, parent, stall_reason)
    Target(address, kubernetes, namespace, app_id).run(
        partial(listing.show, filters=filters, limit=limit, form=output)
    )


@workflow.command("history")
def history_(
    instance_id: flags.Id,
    output: Output = Format.SHORT,
    address: Address = None,
    kubernetes: Kubernetes = False,
    namespace: Namespace = None,
    app_id: AppId = None,
) -> None:
    """Show the events of a workflow's current execution."""
    Target(address, kubernetes, namespace, app_id).run(
        partial(history.show, instance_id=instance_id, form=output)
    )


@workflow.command()
def explain(
    instance_id: flags.Id,
    output: Output = Format.SHORT,
    address: Address = None,
    kubernetes: Kubernetes = False,
    namespace: Namespace = None,
    app_id: AppId = None,
) -> None:
    """Say what a workflow waits for, and what to do about it."""
    target = Target(address, kubernetes, namespace, app_id)
    target.run(partial(explanation.show, target=target, instance_id=instance_id, form=output))


@workflow.command()
def raise_event(
    instance_id: Annotated[str, typer.Argument(metavar="ID/EVENT", help="As in order-1/approved.")],
    event: Annotated[
        str | None, typer.Argument(metavar="EVENT", help="The name on its own, if it has a slash.")
    ] = None,
    payload: flags.Input = None,
    address: Address = None,
    kubernetes: Kubernetes = False,
    namespace: Namespace = None,
    app_id: AppId = None,
) -> None:
    """Send an event to a workflow."""
    if event is None:
        instance_id, _, event = instance_id.rpartition("/")
    if not (instance_id and event):
        raise typer.BadParameter("give both, as in order-1/approved.", param_hint="ID/EVENT")
    Target(address, kubernetes, namespace, app_id).run(
        lambda client: client.post("raise-event", id=instance_id, name=event, input=payload)
    )
    say(f"Raised {event} for {instance_id}.")


@workflow.command()
def suspend(
    instance_id: flags.Id,
    reason: flags.Reason = None,
    address: Address = None,
    kubernetes: Kubernetes = False,
    namespace: Namespace = None,
    app_id: AppId = None,
) -> None:
    """Pause a workflow. Its events and results are kept."""
    Target(address, kubernetes, namespace, app_id).run(
        lambda client: client.post("suspend", id=instance_id, reason=reason)
    )
    say(f"Suspended {instance_id}.")


@workflow.command()
def resume(
    instance_id: flags.Id,
    reason: flags.Reason = None,
    address: Address = None,
    kubernetes: Kubernetes = False,
    namespace: Namespace = None,
    app_id: AppId = None,
) -> None:
    """Let a suspended workflow go on."""
    Target(address, kubernetes, namespace, app_id).run(
        lambda client: client.post("resume", id=instance_id, reason=reason)
    )
    say(f"Resumed {instance_id}.")


@workflow.command(cls=flags.Filtered)
def terminate(
    ids: flags.Ids = None,
    output: Annotated[
        str | None, option("--output -o", "JSON", "The workflow's output.", flags.json_text)
    ] = None,
    everything: flags.All = False,
    name: flags.Name = None,
    status: flags.Status = None,
    max_age: flags.MaxAge = None,
    min_age: flags.OlderThan = None,
    id_prefix: flags.IdPrefix = None,
    parent: flags.Parent = None,
    stall_reason: flags.StallReason = None,
    recursive: flags.Recursive = True,
    dry_run: flags.DryRun = False,
    address: Address = None,
    kubernetes: Kubernetes = False,
    namespace: Namespace = None,
    app_id: AppId = None,
) -> None:
    """End workflows, by ID or by filter."""
    filters = Filters(name, status, max_age, min_age, id_prefix, parent, stall_reason)
    fields = {"output": output, "recursive": recursive}
    action = bulk.Action("terminate", "Terminated", flags.UNFINISHED, fields)
    selection = _selection(ids, everything, filters)
    Target(address, kubernetes, namespace, app_id).run(
        partial(bulk.apply, action=action, selection=selection, dry_run=dry_run)
    )


@workflow.command()
def rerun(
    instance_id: flags.Id,
    event_id: Annotated[
        int,
        typer.Option("--event-id", "-e", min=0, metavar="N", help="Where from: see `history`."),
    ] = 0,
    new_instance_id: Annotated[
        str | None, option("--new-instance-id", "ID", "The new one's ID.  [default: a UUID]")
    ] = None,
    payload: flags.Input = None,
    address: Address = None,
    kubernetes: Kubernetes = False,
    namespace: Namespace = None,
    app_id: AppId = None,
) -> None:
    """Run a finished workflow again from one of its events, and print the new ID."""
    rerun = Target(address, kubernetes, namespace, app_id).run(
        lambda client: client.post(
            "rerun", id=instance_id, eventId=event_id, newId=new_instance_id, input=payload
        )
    )
    say(rerun["id"])


@workflow.command(cls=flags.Filtered)
def purge(
    ids: flags.Ids = None,
    everything: flags.All = False,
    name: flags.Name = None,
    status: flags.Status = None,
    max_age: flags.MaxAge = None,
    min_age: flags.OlderThan = None,
    id_prefix: flags.IdPrefix = None,
    parent: flags.Parent = None,
    stall_reason: flags.StallReason = None,
    force: Annotated[bool, typer.Option("--force", help="Even if it has not finished.")] = False,
    recursive: flags.Recursive = True,
    dry_run: flags.DryRun = False,
    _database: flags.Database = None,
    address: Address = None,
    kubernetes: Kubernetes = False,
    namespace: Namespace = None,
    app_id: AppId = None,
) -> None:
    """Delete finished workflows for good, by ID or by filter."""
    filters = Filters(name, status, max_age, min_age, id_prefix, parent, stall_reason)
    statuses = ("STALLED",) if stall_reason else flags.FINISHED
    action = bulk.Action("purge", "Purged", statuses, {"force": force, "recursive": recursive})
    selection = _selection(ids, everything, filters)
    Target(address, kubernetes, namespace, app_id).run(
        partial(bulk.apply, action=action, selection=selection, dry_run=dry_run)
    )


def _selection(ids: list[str] | None, everything: bool, filters: Filters) -> list[str] | Filters:
    if bool(ids) == bool(everything or filters.parameters()):
        raise typer.BadParameter(
            "give either IDs, or else --all or filters such as --filter-name.", param_hint="ID"
        )
    return list(dict.fromkeys(ids)) if ids else filters
