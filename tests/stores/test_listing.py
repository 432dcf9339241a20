"""What a listing costs, counted in work done and not in time. The contract has what it returns."""

import asyncio
import threading

import pytest

from perdure.placement import ALL_SHARDS
from perdure_sidecar.core.records import Status
from perdure_sidecar.stores import listing
from perdure_sidecar.stores.protocol import Query
from tests.support.store_records import create, following

COUNT = 3000
SELECTIVE = [
    Query(),
    Query(frozenset({Status.COMPLETED})),
    Query(frozenset({Status.STALLED, Status.FAILED})),
    Query(name="rare"),
    Query(frozenset({Status.STALLED}), name="wf0"),
    Query(frozenset({Status.COMPLETED}), name="wf1", created_to=COUNT * 10**5),
    Query(id_prefix="0-0001"),
    Query(id_prefix="1-"),
    Query(id_prefix="old"),
    Query(parent_id="p3"),
    Query(stall_reason=1),
    Query(by_end=True),
    Query(frozenset({Status.FAILED}), by_end=True),
    Query(name="wf1", ended_to=COUNT * 10**5, by_end=True),
    Query(ended_from=(COUNT - 20) * 10**6),
    Query(parent_id="p3", by_end=True),
]


async def fill(store):
    writes = [
        create(
            f"{n % 2}-{n:05}",
            name=f"wf{n % 2}",
            status=Status.COMPLETED,
            created_at=n * 10**6,
            updated_at=n * 10**6,
            parent_id=f"p{n // 5}",
        )
        for n in range(COUNT)
    ]
    writes.append(create("stalled", name="rare", status=Status.STALLED, stall_reason=1))
    writes += [create(f"old{n}", name="wf0", created_at=-(2**40) + n) for n in range(25)]
    await asyncio.gather(*map(store.commit, writes))


async def test_sqlite_reads_a_page_and_not_the_table(opened, monkeypatch):
    monkeypatch.setattr(listing, "FEW_IDS", 20)
    await fill(store := await opened(None))
    steps = []
    await store._listing.run(
        lambda: store._lister._connected().set_progress_handler(lambda: steps.append(1), 100)
    )

    async def cost(call):
        steps.clear()
        await call
        return 100 * len(steps)

    assert await cost(store.counts()) > COUNT
    assert await cost(store.counts(Status.STALLED)) < COUNT
    for query in SELECTIVE:
        for after in (None, (COUNT * 10**6 // 2, "")):
            assert await cost(store.newest(query, after, 3)) < COUNT, query
    lately = (COUNT - 20) * 10**6
    for query in (Query(ended_from=lately), Query(created_from=lately), Query(id_prefix="0-0001")):
        assert await cost(store.tally(query, "name")) < COUNT, query


async def test_a_slow_listing_holds_up_no_work_in_sqlite(opened):
    store = await opened(None)
    store._listing.run((finished := threading.Event()).wait)
    try:
        counting = asyncio.create_task(store.counts())
        await store.commit(write := create(due_at=1))
        assert (await store.load("order", ())).summary == write.summary
        assert await store.due(ALL_SHARDS, 1, None, 1) == [write.summary]
        assert not counting.done()
    finally:
        finished.set()
    assert await counting == {(Status.RUNNING, None): 1}


@pytest.mark.parametrize("component", ["postgres"], indirect=True)
async def test_slow_listings_leave_connections_for_other_work(connect):
    store = await connect()
    finished = asyncio.Event()
    slow = [
        asyncio.create_task(store._pool.run(lambda _: finished.wait(), low_priority=True))
        for _ in range(10)
    ]
    counting = asyncio.create_task(store.counts())
    await store.commit(write := create())
    await store.commit(write := following(write))
    assert (await store.load("order", ())).summary == write.summary
    assert not counting.done()
    finished.set()
    await asyncio.gather(*slow)
    assert await counting == {(Status.RUNNING, None): 1}
