"""`perdure workflow export`: whole histories as JSON Lines, a few in memory at a time."""

import asyncio
import json

import typer

from perdure_cli.client import Client, Json, Refused
from perdure_cli.terminal import counted, note
from perdure_cli.workflow.flags import Filters

_AT_ONCE = 4


async def write(client: Client, filters: Filters, limit: int) -> None:
    """Exits with status 1 if a workflow that still exists is left out."""
    written = failed = 0
    try:
        async for page in client.pages("instances", limit, details=False, **filters.parameters()):
            ids = [row["id"] for row in page["instances"]]
            for some in (ids[at : at + _AT_ONCE] for at in range(0, len(ids), _AT_ONCE)):
                found = await asyncio.gather(*(_fetch(client, each) for each in some))
                for instance_id, history in zip(some, found, strict=True):
                    if not isinstance(history, Refused):
                        _print(history)
                        written += 1
                    elif history.code == "ERR_INSTANCE_ID_NOT_FOUND":
                        note(f"Skipped {instance_id}, which has been purged since the listing.")
                    else:
                        note(f"Error: could not export {instance_id}: {history}")
                        failed += 1
                if all(isinstance(history, Refused) for history in found):
                    await _check_sidecar(client, filters)
    except Refused as refusal:
        message = f"{refusal} The export is incomplete, with {counted(written, 'workflow')}."
        raise Refused(refusal.code, message) from None
    left_out = f", and left out {failed:,}" if failed else ""
    note(f"Exported {counted(written, 'workflow')}{left_out}.")
    if failed:
        raise typer.Exit(1)


async def _fetch(client: Client, instance_id: str) -> Json | Refused:
    try:
        return await client.get("export", id=instance_id)
    except Refused as refusal:
        if refusal.code == "ERR_NOT_FOUND":
            message = "This sidecar's release cannot export histories. Upgrade it."
            raise Refused(refusal.code, message) from None
        return refusal


async def _check_sidecar(client: Client, filters: Filters) -> None:
    """Raises `Refused` if the sidecar or its store is down, so that the rest are not waited for."""
    await client.get("instances", limit=1, details=False, **filters.parameters())


def _print(history: Json) -> None:
    try:
        typer.echo(json.dumps(history, separators=(",", ":")))
    except BrokenPipeError:
        raise
    except OSError as error:
        raise Refused("", f"Cannot write the output: {error.strerror}.") from None
