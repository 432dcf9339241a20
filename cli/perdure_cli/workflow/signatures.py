"""`perdure workflow verify` and `perdure workflow sign`."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator

import typer

from perdure_cli.client import Client, Json, Refused
from perdure_cli.terminal import clipped, counted, note, say
from perdure_cli.workflow.flags import Filters

_AT_ONCE = 8


async def verify(client: Client, selection: list[str] | Filters) -> None:
    """Exits with status 1 unless every signature holds."""
    valid, failed, remedies = 0, 0, dict[str, None]()

    async def check(instance_id: str) -> Json | None:
        try:
            return await client.get("verify", id=instance_id)
        except Refused as refusal:
            if refusal.code == "ERR_INSTANCE_ID_NOT_FOUND" and isinstance(selection, Filters):
                return None  # It has been purged since the listing.
            raise _explained(refusal) from None

    async for ids in _ids(client, selection):
        for some in (ids[at : at + _AT_ONCE] for at in range(0, len(ids), _AT_ONCE)):
            for found in filter(None, await asyncio.gather(*map(check, some))):
                if found["signature"] == "off":
                    raise Refused("", "This sidecar does not sign. Enable WorkflowHistorySigning.")
                if found["signature"] == "valid":
                    valid += 1
                else:
                    say(f"{found['id']}: {found['problem']}")
                    failed += 1
                    remedies[found["remedy"]] = None
    say(f"Verified {counted(valid + failed, 'workflow')}: {valid:,} valid, {failed:,} not valid.")
    for remedy in remedies:
        note(remedy)
    if failed:
        raise typer.Exit(1)


async def sign(client: Client, ids: list[str] | None, dry_run: bool) -> None:
    """Exits with status 1 if a row has a signature that does not hold."""
    tally = Counter[str]()
    async for found in _signed(client, ids, dry_run):
        tally[found["signature"]] += 1
        name = found["id"] if len(found["id"]) <= 1024 else clipped(found["id"].rstrip("_"), 80)
        if found["signature"] == "invalid":
            note(f"Error: {name} is not signed again. {found['problem']} {found['remedy']}")
        elif found["signature"] == "unsigned" and dry_run:
            say(name)
    verb = "Would sign" if dry_run else "Signed"
    say(f"{verb} {counted(tally['unsigned'], 'row')}. Signed already: {tally['valid']:,}.")
    if tally["invalid"]:
        raise typer.Exit(1)


async def _ids(client: Client, selection: list[str] | Filters) -> AsyncIterator[list[str]]:
    if isinstance(selection, Filters):
        async for page in client.pages("instances", 0, details=False, **selection.parameters()):
            yield [row["id"] for row in page["instances"]]
    else:
        yield selection


async def _signed(client: Client, ids: list[str] | None, dry_run: bool) -> AsyncIterator[Json]:
    requests: list[Json] = [{"id": each} for each in reversed(ids or ())] or [{}]
    while requests:
        try:
            page = await client.post("sign", dryRun=dry_run, **requests.pop())
        except Refused as refusal:
            raise _explained(refusal) from None
        for found in page["found"]:
            yield found
        if page["next"]:
            requests.append({"cursor": page["next"]})


def _explained(refusal: Refused) -> Refused:
    if refusal.code == "ERR_NOT_FOUND":
        return Refused(refusal.code, "This sidecar's release cannot sign history. Upgrade it.")
    return refusal
