"""Reads that go straight to the store. They need no owner, so any sidecar serves them."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from perdure.wire import taskhub_pb2 as pb
from perdure_sidecar.core.errors import Unavailable
from perdure_sidecar.core.instance import Instance
from perdure_sidecar.core.records import Section, Snapshot, Status, Summary
from perdure_sidecar.core.restore import restore
from perdure_sidecar.core.view import view
from perdure_sidecar.stores.protocol import Query, Store, StoreUnavailable


class Descendant(NamedTuple):
    instance_id: str
    execution_id: str
    """Empty for a child that its parent has yet to start."""
    live: bool


async def read_snapshot(
    store: Store, instance_id: str, sections: Collection[Section]
) -> Snapshot | None:
    try:
        snapshot = await store.load(instance_id, sections)
    except StoreUnavailable as error:
        raise Unavailable(str(error)) from error
    return snapshot if snapshot and snapshot.summary.status != Status.PURGED else None


async def read_page(store: Store, query: Query, after: str | None, limit: int) -> Sequence[Summary]:
    try:
        return await store.find(query, after, limit)
    except StoreUnavailable as error:
        raise Unavailable(str(error)) from error


async def read_state(store: Store, instance_id: str, payloads: bool) -> pb.WorkflowState | None:
    snapshot = await read_snapshot(store, instance_id, (Section.DETAILS,) if payloads else ())
    return view(snapshot.summary, snapshot.entries.get(Section.DETAILS)) if snapshot else None


async def read_instance(store: Store, instance_id: str) -> Instance | None:
    snapshot = await read_snapshot(store, instance_id, tuple(Section))
    return restore(snapshot) if snapshot else None


async def read_descendants(store: Store, root: Instance, app_id: str) -> list[Descendant]:
    """Parents before their children. An id that something else has since taken is left out."""
    found: list[Descendant] = []
    seen = {root.id}
    pending = _children(root, app_id)
    while pending:
        child_id, parent_execution, unsent = pending.pop()
        if child_id in seen:
            continue
        child = await read_instance(store, child_id)
        if unsent:
            seen.add(child_id)
            found.append(Descendant(child_id, "", live=True))
        elif child and child.header.origin.execution_id == parent_execution:
            seen.add(child_id)
            found.append(Descendant(child_id, child.execution_id, child.live))
            pending += _children(child, app_id)
    return found


def _children(parent: Instance, app_id: str) -> list[tuple[str, str, bool]]:
    unsent = {message.instance_id for message in parent.outbox.values() if message.receipt}
    return [
        (child.instance_id, parent.execution_id, child.instance_id in unsent)
        for child in parent.ledger.children.values()
        if child.app_id in ("", app_id)
    ]
