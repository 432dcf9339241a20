"""The routes that verify an instance's signature, and that sign the instances which have none."""

import asyncio
from typing import TYPE_CHECKING

from perdure_sidecar.api.management import cursors, requests
from perdure_sidecar.api.management.reads import existing
from perdure_sidecar.api.management.views import Json, time_of
from perdure_sidecar.core import tampering
from perdure_sidecar.core.errors import NoSuchInstance, Unsupported
from perdure_sidecar.core.records import Status
from perdure_sidecar.runtime.engine import Engine

if TYPE_CHECKING:
    from perdure_sidecar.signing.store import Verdict

_PAGE = 200
_AT_ONCE = 8


class Sign(requests.Body):
    """The body of the `sign` route. Without an `id`, it takes the next page of all rows."""

    id: requests.Name | None = None
    cursor: str | None = None
    dry_run: bool = False


async def verify(engine: Engine, asked: requests.OfInstance) -> Json:
    if (store := engine.signed_store()) is None:
        await existing(engine, asked.id)
        return _found(asked.id, None)
    verdict = await store.verify(asked.id)
    if verdict is None or (verdict.status == Status.PURGED and not verdict.problem):
        raise NoSuchInstance.named(asked.id)
    return _found(asked.id, verdict)


async def sign(engine: Engine, asked: Sign) -> Json:
    if (store := engine.signed_store()) is None:
        raise Unsupported(
            "This sidecar does not sign. Enable WorkflowHistorySigning, and restart every sidecar "
            "of the app first."
        )
    if asked.id is not None and asked.cursor:
        raise requests.malformed("Give either 'id' or 'cursor'.")
    if asked.id is None:
        after = cursors.scan_before(asked.cursor) if asked.cursor else None
        ids, position = await store.scan(after, _PAGE)
    else:
        ids, position = [asked.id], None
    found = []
    for some in (ids[at : at + _AT_ONCE] for at in range(0, len(ids), _AT_ONCE)):
        verdicts = await asyncio.gather(*(store.sign(i, dry_run=asked.dry_run) for i in some))
        found += [_found(*pair) for pair in zip(some, verdicts, strict=True) if pair[1]]
    if asked.id is not None and not found:
        raise NoSuchInstance.named(asked.id)
    return {"found": found, "next": None if position is None else cursors.after_scan(position)}


def _found(instance_id: str, verdict: "Verdict | None") -> Json:
    problem, signed_at = (verdict.problem, verdict.signed_at) if verdict else (None, None)
    signature = "valid" if verdict else "off"
    if problem:
        signature = "unsigned" if problem.cause == tampering.Cause.UNSIGNED else "invalid"
    return {
        "id": instance_id,
        "signature": signature,
        "problem": problem and f"{problem.why[0].upper()}{problem.why[1:]}.",
        "remedy": problem and tampering.REMEDIES[problem.cause],
        "signedAt": None if signed_at is None else time_of(signed_at),
    }
