"""What `KeyValue` promises, in memory and on a stock etcd."""

import asyncio
from contextlib import aclosing
from uuid import uuid4

import pytest

from perdure_scheduler.kv.etcd import EtcdKeyValue
from perdure_scheduler.kv.memory import MemoryKeyValue
from perdure_scheduler.kv.protocol import (
    MAX_OPERATIONS,
    MAX_REQUEST_BYTES,
    Change,
    Delete,
    Entry,
    HistoryLost,
    LeaseExpired,
    Put,
    Refused,
    RevisionIs,
    Transaction,
    ValueIs,
    get,
    pages,
)
from tests.support.servers import Etcd


@pytest.fixture(scope="module")
def etcd(tmp_path_factory):
    with Etcd(tmp_path_factory.mktemp("etcd")) as etcd:
        yield etcd


@pytest.fixture(params=["memory", "etcd"])
async def kv(request, etcd):
    if request.param == "memory":
        yield MemoryKeyValue()
    else:
        kv = EtcdKeyValue(etcd.endpoints, deadline=30)
        yield kv
        await kv.close()


@pytest.fixture
def p():
    """A prefix of the test's own."""
    return uuid4().hex.encode() + b"/"


async def apply(kv, *operations):
    return (await kv.commit(Transaction([], operations))).revision


async def test_pages_show_one_revision_in_key_order(kv, p):
    keys = [p + bytes([byte]) for byte in (0, 1, 97, 255)]
    written = await apply(kv, *(Put(key, b"old") for key in keys[::-1]), Put(p[:-1] + b"0", b""))
    first = await kv.range(p, limit=3)
    await apply(kv, Delete(keys[3]), Put(p + b"z", b"new"))
    rest = await kv.range(p, after=keys[2], limit=1, revision=first.revision)
    assert [*first.entries, *rest.entries] == [Entry(key, b"old", written) for key in keys]
    assert (first.more, rest.more, rest.revision) == (True, False, written)
    assert [e.key async for page in pages(kv, p) for e in page.entries] == [*keys[:3], p + b"z"]
    assert await get(kv, p) is None


async def test_conditions_guard_a_transaction(kv, p):
    written = await apply(kv, Put(p, b""))
    for condition, holds in [
        (RevisionIs(p, written), True),
        (RevisionIs(p, written - 1), False),
        (RevisionIs(p, 0), False),
        (RevisionIs(p + b"absent", 0), True),
        (ValueIs(p, b""), True),
        (ValueIs(p, b"other"), False),
        (ValueIs(p + b"absent", b""), False),
    ]:
        before = await apply(kv, Delete(p + b"mark"))
        outcome = await kv.commit(Transaction([condition], [Put(p + b"mark", b"")]))
        assert outcome == (holds, before + holds), condition
        assert bool(await get(kv, p + b"mark")) == holds


async def test_nested_transactions_fail_one_by_one_and_see_the_store_as_it_was(kv, p):
    a, b = p + b"a", p + b"b"
    written = await apply(kv, Put(a, b""), Put(b, b""), Put(p, b""))
    await apply(
        kv,
        Delete(p),
        Transaction([RevisionIs(p, written)], [Delete(a)]),
        Transaction([RevisionIs(b, 1)], [Delete(b)]),
    )
    assert [entry.key for entry in (await kv.range(p)).entries] == [b]


async def test_stock_limits_are_enforced(kv, p):
    puts = [Put(p + b"%d" % n, b"") for n in range(MAX_OPERATIONS + 1)]
    nested = [Transaction([], [Delete(put.key)]) for put in puts]
    for operations in (
        puts,
        nested[:MAX_OPERATIONS],
        [puts[0], puts[0]],
        [puts[0], Delete(puts[0].key)],
        [Put(p, bytes(MAX_REQUEST_BYTES))],
        [Put(p, bytes(2 * MAX_REQUEST_BYTES))],
    ):
        with pytest.raises(Refused):
            await apply(kv, *operations)
    assert (await kv.range(p)).entries == []
    await apply(kv, *puts[:MAX_OPERATIONS])
    await apply(kv, *nested[: MAX_OPERATIONS - 1])
    await apply(kv, Delete(p), Delete(p))
    assert len((await kv.range(p)).entries) == 1


async def test_keys_end_with_their_lease(kv, p):
    lease = await kv.grant(60)
    await apply(kv, Put(p + b"leased", b"", lease), Put(p + b"freed", b"", lease))
    await apply(kv, Put(p + b"freed", b""))
    await kv.keep_alive(lease)
    await kv.revoke(lease)
    await kv.revoke(lease)
    assert [entry.key for entry in (await kv.range(p)).entries] == [p + b"freed"]
    with pytest.raises(LeaseExpired):
        await kv.keep_alive(lease)
    with pytest.raises(LeaseExpired):
        await apply(kv, Put(p, b"", lease))


async def test_a_lease_that_is_not_kept_alive_lapses(kv, p):
    written = await apply(kv, Put(p, b"", await kv.grant(2)))
    async with aclosing(kv.watch(p, written)) as watch:
        assert await anext(watch) == [Change(p, None, written + 1)]


async def test_a_watch_gives_past_and_future_changes_once_and_in_order(kv, p):
    start = await apply(kv, Put(p + b"before", b""))
    await apply(kv, Put(p + b"a", b"1"), Put(p + b"b", b""), Put(p[:-1], b"elsewhere"))
    async with aclosing(kv.watch(p, start)) as watch:
        past = await anext(watch)
        assert past == [Change(p + b"a", b"1", start + 1), Change(p + b"b", b"", start + 1)]
        coming = asyncio.create_task(anext(watch))
        await apply(kv, Delete(p + b"a"))
        assert await coming == [Change(p + b"a", None, start + 2)]


async def test_lost_history_is_reported(kv, p):
    first, kept, last = [await apply(kv, Put(p, b"%d" % n)) for n in range(3)]
    await kv.compact(kept)
    await kv.compact(first)
    for revision in (first, last + 100):
        with pytest.raises(HistoryLost):
            await kv.range(p, revision=revision)
        with pytest.raises(HistoryLost):
            await anext(kv.watch(p, revision))
    assert (await kv.range(p, revision=kept)).entries == [Entry(p, b"1", kept)]
    async with aclosing(kv.watch(p, kept)) as watch:
        assert await anext(watch) == [Change(p, b"2", last)]


async def test_deleting_a_prefix_spares_its_neighbours(kv, p):
    await apply(kv, *(Put(p + name, b"") for name in (b"a/1", b"a/2", b"a0", b"b/1")))
    assert [await kv.delete_all(p + b"a/") for _ in range(2)] == [2, 0]
    assert [entry.key for entry in (await kv.range(p)).entries] == [p + b"a0", p + b"b/1"]
