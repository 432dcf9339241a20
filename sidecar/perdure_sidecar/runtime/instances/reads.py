"""Reads that go straight to the store. They need no owner, so any sidecar serves them."""

from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Collection, Sequence

from perdure.wire import taskhub_pb2 as pb
from perdure_sidecar.core.errors import Unavailable
from perdure_sidecar.core.instance import Instance
from perdure_sidecar.core.records import TERMINAL, Section, Snapshot, Status, Summary
from perdure_sidecar.core.restore import restore
from perdure_sidecar.core.view import view_for_client
from perdure_sidecar.stores.protocol import Position, Query, Store, StoreUnavailable

PAGE = 500
_LIVE = frozenset(Status) - TERMINAL - {Status.PURGED}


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


async def read_newest(
    store: Store, query: Query, after: Position | None, limit: int
) -> Sequence[Summary]:
    try:
        return await store.newest(query, after, limit)
    except StoreUnavailable as error:
        raise Unavailable(str(error)) from error


async def pages(
    query: Callable[[Summary | None, int], Awaitable[Sequence[Summary]]],
) -> AsyncGenerator[Sequence[Summary], None]:
    last = None
    while page := await query(last, PAGE):
        yield page
        if len(page) < PAGE:
            return
        last = page[-1]


async def live_rows(store: Store, glob: str) -> AsyncIterator[Sequence[Summary]]:
    """Pages of unfinished instances, newest first, that hold all those whose names match.

    The store can filter by a whole name only, so the caller applies a glob that has a wildcard.
    """
    query = Query(_LIVE, name=None if set(glob) & set("*?[") else glob, verified=False)
    last = None
    while page := await store.newest(query, last, PAGE):
        yield page
        if len(page) < PAGE:
            return
        last = page[-1].created_at, page[-1].instance_id


async def read_state(store: Store, instance_id: str, payloads: bool) -> pb.WorkflowState | None:
    snapshot = await read_snapshot(store, instance_id, (Section.DETAILS,) if payloads else ())
    if snapshot is None:
        return None
    return view_for_client(snapshot.summary, snapshot.entries.get(Section.DETAILS))


async def read_instance(store: Store, instance_id: str) -> Instance | None:
    snapshot = await read_snapshot(store, instance_id, tuple(Section))
    return restore(snapshot) if snapshot else None
