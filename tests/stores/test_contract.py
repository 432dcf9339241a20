"""What every store promises."""

import asyncio
import random
from collections import Counter
from functools import partial

import pytest

from perdure.placement import ALL_SHARDS, shard_of
from perdure_sidecar.core.records import MAX_NAME_BYTES, Fence, Section, Status, Write
from perdure_sidecar.stores import listing
from perdure_sidecar.stores.protocol import (
    Claim,
    ClaimKey,
    Conflict,
    Intervals,
    Query,
    StoreUnavailable,
)
from tests.support.scale import sized
from tests.support.store_records import EVERYTHING, create, deleting, following, summary

HISTORY, INBOX = Section.HISTORY, Section.INBOX

stores = partial(pytest.mark.parametrize, "component", indirect=True)
every_store = stores(
    ["memory", "sqlite", "postgres", "redis", *sized(usual=[], full=["pgbouncer"])]
)
durable_stores = stores(["sqlite", "postgres", "pgbouncer", "redis"])
shared_stores = stores(["postgres", "pgbouncer", "redis"])

HOSTILE_IDS = [
    *("a", "A", "a ", "a\0", "a\0b", "\0", "a\n", "007", "7", "7.0", "%", "_", "*", "[a]", "\\"),
    *("'; DROP TABLE perdure_instances; --", '"', "$1", "?", "{tag}", "a||b", "0:a", "meta"),
    *("-", "+", "(a", "é", "e\u0301", "\uffff", "\U00010000", "\U0010ffff", "\ufeffa"),
    "".join(map(chr, random.Random(1).choices(range(0x10000, 0x110000), k=MAX_NAME_BYTES // 4))),
]


@pytest.fixture
async def store(connect):
    return await connect()


async def outcomes(*calls):
    results = await asyncio.gather(*calls, return_exceptions=True)
    return [result and type(result) for result in results]


async def all_pages(fetch, limit, cursor=lambda row: row):
    rows = list(page := await fetch(None, limit))
    while len(page) == limit:
        rows += (page := await fetch(cursor(page[-1]), limit))
    return [row.instance_id for row in rows]


async def newest(store, limit, **filters):
    query = Query(**filters)
    return await all_pages(partial(store.newest, query), limit, query.position)


@every_store
async def test_what_was_committed_is_loaded(store):
    assert await store.load("order", EVERYTHING) is None
    write = create(
        put=[(HISTORY, 10, b"ten"), (HISTORY, 2, b""), (INBOX, -1, bytes(range(256)))],
        status=Status.STALLED,
        parent_id="",
        stall_reason=0,
        created_at=-(2**62),
        updated_at=2**63 - 1,
        needs_worker=True,
        due_at=0,
        header=b"\0\xff",
    )
    await store.commit(write)
    loaded = await store.load("order", [HISTORY, Section.OUTBOX])
    assert repr(loaded.summary) == repr(write.summary)
    assert loaded.entries == {HISTORY: {2: b"", 10: b"ten"}, Section.OUTBOX: {}}
    assert list(loaded.entries[HISTORY]) == [2, 10]
    assert (await store.load("order", [INBOX])).entries == {INBOX: {-1: bytes(range(256))}}
    assert await store.load("order", ()) == (write.summary, {})


@every_store
async def test_a_write_clears_then_removes_then_puts(store):
    first = create(put=[(section, n, b"old") for section in (HISTORY, INBOX) for n in (1, 2, 3)])
    await store.commit(first)
    put = [(INBOX, 2, b"early"), (HISTORY, 1, b"new"), (INBOX, 2, b"late")]
    removed = [(INBOX, 1), (INBOX, 8), (INBOX, 9), (INBOX, 2)]
    await store.commit(following(first, clear=(HISTORY,), remove=removed, put=put))
    loaded = await store.load("order", [HISTORY, INBOX])
    assert loaded.entries == {HISTORY: {1: b"new"}, INBOX: {2: b"late", 3: b"old"}}


@every_store
@pytest.mark.parametrize("fence", [None, Fence("e1", 2), Fence("e2", 1), Fence("", 0)])
async def test_a_wrong_fence_changes_nothing(store, fence):
    await store.commit(create(put=[(HISTORY, 0, b"kept"), (INBOX, 0, b"kept")]))
    await store.write_claims([claim := Claim(ClaimKey("order", "e1", 0, "h"), 1, False)], [])
    before = await store.load("order", EVERYTHING)
    put = ((HISTORY, 0, b"x"), (HISTORY, 1, b"x"))
    for row in (summary(version=9, due_at=1), None):
        with pytest.raises(Conflict):
            await store.commit(Write("order", fence, row, (HISTORY,), ((INBOX, 0),), put))
    assert await store.load("order", EVERYTHING) == before
    assert await store.claims("order") == [claim]
    assert await store.due(ALL_SHARDS, 5, None, 5) == []


@every_store
async def test_a_fence_needs_a_row(store):
    for write in (following(create()), deleting(create())):
        with pytest.raises(Conflict):
            await store.commit(write)
    assert await store.load("order", ()) is None


@every_store
async def test_a_deleted_instance_leaves_nothing_for_the_next_with_its_id(store):
    first = create(put=[(s, 1, b"old") for s in Section], due_at=1, needs_worker=True)
    await store.commit(first)
    await store.write_claims([Claim(ClaimKey("order", "e1", 0, "h"), 1, False)], [])
    await store.commit(deleting(first))
    assert await store.load("order", EVERYTHING) is None
    await store.commit(create())
    assert not any((await store.load("order", EVERYTHING)).entries.values())
    assert await store.claims("order") == []
    assert await store.due(ALL_SHARDS, 5, None, 5) == []
    assert await store.needing_worker(ALL_SHARDS, None, 5) == []


@every_store
async def test_a_conflict_does_not_fail_or_touch_the_writes_beside_it(store):
    def write(number, data):
        return create(f"i{number}", put=[(HISTORY, n, data) for n in range(3)])

    await asyncio.gather(*(store.commit(write(n, b"first")) for n in range(0, 600, 3)))
    results = await outcomes(*(store.commit(write(n, b"%d" % n)) for n in range(600)))
    assert results == [Conflict, None, None] * 200
    for n in range(0, 600, 7):
        loaded = await store.load(f"i{n}", [HISTORY])
        assert list(loaded.entries[HISTORY].values()) == [b"%d" % n if n % 3 else b"first"] * 3


@every_store
async def test_one_of_many_racing_writes_wins(store):
    results = await outcomes(*(store.commit(create(put=[(INBOX, n, b"")])) for n in range(20)))
    assert results.count(Conflict) == 19
    assert (await store.load("order", [INBOX])).entries[INBOX] == {results.index(None): b""}


@every_store
async def test_a_cancelled_commit_does_not_break_the_others(store):
    for turns in range(1, 5):
        writes = [create(f"i{turns}-{n}") for n in range(10)]
        tasks = [asyncio.create_task(store.commit(write)) for write in writes]
        for _ in range(turns):
            await asyncio.sleep(0)
        for task in tasks[::2]:
            task.cancel()
        await asyncio.gather(*tasks[1::2])
        for write in writes[1::2]:
            assert await store.load(write.instance_id, ()) == (write.summary, {})


@every_store
async def test_ten_thousand_entries_in_one_write(store):
    first = create(put=[(INBOX, n, b"%d" % n) for n in range(10_000)])
    await store.commit(first)
    moved = following(
        first,
        remove=[(INBOX, n) for n in range(9_999)],
        put=[(HISTORY, n, b"h") for n in range(10_000)],
    )
    await store.commit(moved)
    loaded = await store.load("order", [HISTORY, INBOX])
    assert list(loaded.entries[HISTORY]) == list(range(10_000))
    assert loaded.entries[INBOX] == {9_999: b"9999"}


@every_store
async def test_an_entry_larger_than_a_batch(store):
    data = random.Random(1).randbytes(6 << 20)
    await asyncio.gather(store.commit(create(put=[(HISTORY, 0, data)])), store.commit(create("b")))
    assert (await store.load("order", [HISTORY])).entries[HISTORY][0] == data


@every_store
async def test_hostile_ids_stay_distinct_and_sort_by_their_bytes(store):
    async def store_and_load(text):
        fields = {"name": text, "parent_id": text, "due_at": 1, "needs_worker": True}
        write = create(text, [(HISTORY, 0, text.encode())], execution_id=text[:40], **fields)
        await store.commit(write)
        await store.commit(write := following(write))
        await store.write_claims(
            [claim := Claim(ClaimKey(text, text[:40], 1, text[:40]), 1, True)], []
        )
        assert await store.load(text, [HISTORY]) == (write.summary, {HISTORY: {0: text.encode()}})
        assert await store.claims(text) == [claim]

    await asyncio.gather(*map(store_and_load, HOSTILE_IDS))
    ordered = sorted(HOSTILE_IDS, key=str.encode)
    assert await all_pages(partial(store.find, Query()), 1, lambda r: r.instance_id) == ordered
    assert await all_pages(partial(store.due, ALL_SHARDS, 1), 1) == ordered
    assert await all_pages(partial(store.needing_worker, ALL_SHARDS), 1) == ordered
    assert await newest(store, 1) == ordered[::-1]
    for text in HOSTILE_IDS:
        prefixed = [other for other in ordered if other.startswith(text)]
        for field, ids in (("name", [text]), ("parent_id", [text]), ("id_prefix", prefixed)):
            assert await newest(store, 9, **{field: text}) == ids[::-1]
            found = await store.find(Query(**{field: text}), None, 9)
            assert [row.instance_id for row in found] == ids


@every_store
async def test_find_filters_by_status_and_creation_and_never_shows_the_purged(store):
    late = 2**60
    for n, status in enumerate([Status.RUNNING, Status.FAILED, Status.PURGED, Status.FAILED]):
        await store.commit(create(f"i{n}", status=status, created_at=late + n))

    async def found(**query):
        return [row.instance_id for row in await store.find(Query(**query), None, 10)]

    assert await found() == ["i0", "i1", "i3"]
    assert await found(statuses=frozenset({Status.FAILED, Status.PURGED})) == ["i1", "i3"]
    assert await found(statuses=frozenset()) == []
    assert await found(created_from=late + 1, created_to=late + 1) == ["i1"]
    assert (await store.load("i2", ())).summary.status is Status.PURGED


@every_store
async def test_pages_are_full_however_rare_the_matches(store):
    ids = [f"i{n:04}" for n in range(2500)]
    failed = [ids[0], ids[999], ids[1000], ids[2400]]
    writes = [
        create(
            instance_id,
            status=Status.FAILED
            if instance_id in failed
            else Status.PURGED
            if n % 9
            else Status.RUNNING,
            due_at=-(n // 2),
            created_at=n % 7,
            needs_worker=n % 2 == 0,
        )
        for n, instance_id in enumerate(ids)
    ]
    await asyncio.gather(*map(store.commit, writes))
    shards = frozenset({3, 200})
    ours = [write.summary for write in writes if shard_of(write.instance_id) in shards]
    due = sorted((row.due_at, row.instance_id) for row in ours if row.due_at <= -100)
    waiting = sorted((row.created_at, row.instance_id) for row in ours if row.needs_worker)

    find = partial(store.find, Query(frozenset({Status.FAILED})))
    assert await all_pages(find, 2, lambda row: row.instance_id) == failed
    assert await all_pages(partial(store.due, shards, -100), 12) == [row[1] for row in due]
    assert await all_pages(partial(store.needing_worker, shards), 4) == [row[1] for row in waiting]
    assert await store.due(frozenset(), 0, None, 5) == []
    by_age = sorted(failed, key=lambda i: (ids.index(i) % 7, i), reverse=True)
    assert await newest(store, 2, statuses=frozenset({Status.FAILED})) == by_age
    assert await newest(store, 2, id_prefix="i2400") == ["i2400"]


@every_store
async def test_newest_pages_by_creation_and_id_under_every_filter(store, monkeypatch):
    # Some lie on the edges of the periods and spans in which a common prefix is read.
    times = [-(2**63), -(2**34) - 1, -(2**34), -1_000_002, -1_000_001, -1, 0, 0, 2**63 - 1]
    statuses = [Status.RUNNING, Status.STALLED, Status.PURGED, Status.FAILED]
    writes = [
        create(
            f"{'ab'[n % 2]}\0{n}",
            created_at=times[n % 9],
            status=statuses[n // 2 % 4],
            name=["", "x", "y"][n // 8 % 3],
            parent_id=[None, "", "p"][n // 3 % 3],
            stall_reason=[None, 0, 1, None, None][n % 5] if n // 2 % 4 < 3 else None,
        )
        for n in range(72)
    ]
    await asyncio.gather(*map(store.commit, writes))
    ordered = sorted((w.summary for w in writes), key=lambda r: (r.created_at, r.instance_id))
    for filters in (
        {},
        {"statuses": frozenset(statuses[1:])},
        {"name": ""},
        {"name": "x", "statuses": frozenset({Status.FAILED})},
        {"parent_id": ""},
        {"stall_reason": 0},
        {"created_from": -(2**34), "created_to": -1},
    ):
        for prefix, few_ids in ((None, 0), ("a\0", 0), ("a\0", 18), ("a\0", 100)):
            monkeypatch.setattr(listing, "FEW_IDS", few_ids)
            matches = filter(Query(id_prefix=prefix, **filters).matches, reversed(ordered))
            expected = [row.instance_id for row in matches]
            assert expected
            assert await newest(store, 7, id_prefix=prefix, **filters) == expected, filters
    assert await newest(store, 7, id_prefix="a", name="absent") == []
    assert await newest(store, 7, statuses=frozenset({Status.PURGED})) == []


@every_store
async def test_finished_instances_are_paged_and_counted_by_when_they_ended(store):
    statuses = [Status.FAILED, Status.COMPLETED, Status.TERMINATED, Status.RUNNING, Status.PURGED]
    writes = [
        create(
            f"{'ab'[n % 2]}{n}",
            created_at=n % 11,
            updated_at=100 - n // 2,
            status=statuses[n % 5],
            name="xyz"[n % 3],
            parent_id="p" if n % 4 else None,
        )
        for n in range(60)
    ]
    await asyncio.gather(*map(store.commit, writes))
    # One ends only now, and one is started again, so that it has not ended.
    writes[3] = following(writes[3], status=Status.FAILED, updated_at=90)
    writes[0] = following(writes[0], status=Status.PENDING, execution_id="e2")
    await asyncio.gather(store.commit(writes[3]), store.commit(writes[0]))
    failed, spans = frozenset({Status.FAILED}), Intervals(-5, 7, 20)
    at_90 = await newest(store, 2, statuses=failed, ended_from=90, ended_to=90, by_end=True)
    assert at_90 == ["b3", "a20"]
    assert await newest(store, 2, ended_from=100) == ["b1"]
    for filters in (
        {},
        {"statuses": failed | {Status.RUNNING}},
        {"name": "x"},
        {"id_prefix": "a"},
        {"parent_id": "p"},
        {"created_from": 3, "created_to": 8},
    ):
        for ends in ({}, {"ended_from": 75, "ended_to": 92}):
            for by_end in (False, True):
                asked = filters | ends | {"by_end": by_end}
                query = Query(**asked)
                matches = [w.summary for w in writes if query.matches(w.summary)]
                places = sorted(map(query.position, matches), reverse=True)
                assert await newest(store, 7, **asked) == [i for _, i in places] != [], asked
                assert await store.tally(query, None) == {None: len(matches)}, asked
                assert await store.tally(query, "name") == Counter(row.name for row in matches)
                assert await store.tally(query, spans) == Counter((t + 5) // 7 for t, _ in places)


@every_store
async def test_lists_and_counts_follow_each_change(store):
    assert await store.counts() == {}
    await store.commit(create("other", created_at=2**63 - 1))
    await store.commit(write := create(parent_id="p"))
    assert await store.counts() == {(Status.RUNNING, None): 2}
    await store.commit(write := following(write, status=Status.STALLED, stall_reason=0))
    assert await store.counts() == {(Status.RUNNING, None): 1, (Status.STALLED, 0): 1}
    await store.commit(write := following(write, stall_reason=2, name="new", created_at=5))
    assert await store.counts(Status.STALLED) == {(Status.STALLED, 2): 1}
    assert await store.counts(Status.RUNNING) == {(Status.RUNNING, None): 1}
    for query in (Query(stall_reason=2), Query(name="new"), Query(parent_id="p")):
        assert await store.newest(query, None, 5) == [write.summary]
    assert await newest(store, 5, stall_reason=0) == await newest(store, 5, name="new2") == []
    await store.commit(following(write, status=Status.PURGED))
    assert await store.counts() == {(Status.RUNNING, None): 1}
    assert await store.counts(Status.STALLED) == await store.counts(Status.PURGED) == {}
    assert await newest(store, 5, parent_id="p") == await newest(store, 5, stall_reason=2) == []
    assert await newest(store, 1) == ["other"]


@every_store
async def test_claims_are_overwritten_removed_and_listed_in_order(store):
    keys = [ClaimKey("order", *key) for key in [("e1", 2, "b"), ("e1", 10, "a"), ("e2", 1, "a")]]
    other = Claim(ClaimKey("other", "e1", 2, "b"), 1, False)
    await store.write_claims([other, *(Claim(key, 1, False) for key in reversed(keys))], [])
    assert [claim.key for claim in await store.claims("order")] == keys
    await store.write_claims([Claim(keys[0], 2, True)], [keys[1], keys[1]._replace(host="z")])
    await store.write_claims([], [])
    assert await store.claims("order") == [Claim(keys[0], 2, True), Claim(keys[2], 1, False)]
    assert await store.claims("other") == [other]


@every_store
async def test_a_load_never_sees_half_of_a_write(store):
    write = create(put=[(INBOX, 1, b"")])
    await store.commit(write)

    async def advance(write):
        for n in range(1, 150):
            await store.commit(write := following(write, (INBOX,), put=[(INBOX, n + 1, b"")]))

    writer = asyncio.create_task(advance(write))
    while not writer.done():
        loaded = await store.load("order", [INBOX])
        assert list(loaded.entries[INBOX]) == [loaded.summary.version]
    await writer


@durable_stores
async def test_a_write_that_cannot_be_encoded_fails_alone(store):
    writes = [create("a"), create("bad", name="\ud800"), create("b")]
    assert await outcomes(*map(store.commit, writes)) == [None, UnicodeEncodeError, None]


@durable_stores
async def test_close_finishes_accepted_writes_and_state_and_identity_outlive_it(connect):
    store = await connect()
    pending = asyncio.create_task(store.commit(write := create(put=[(HISTORY, 0, b"kept")])))
    await asyncio.sleep(0)
    await store.close()
    await pending
    assert await outcomes(store.commit(create("b")), store.load("b", ())) == [StoreUnavailable] * 2
    reopened = await connect()
    assert reopened.identity == store.identity
    assert await reopened.load("order", [HISTORY]) == (write.summary, {HISTORY: {0: b"kept"}})


@durable_stores
async def test_apps_and_namespaces_do_not_see_each_other(connect, tmp_path):
    tag = tmp_path.name
    names = [("a:b", tag), ("a", f"b:{tag}"), ("a%3Ab", tag), ("a:b", f"{tag}:ids")]
    apps = [await connect(namespace=namespace, app_id=app_id) for namespace, app_id in names]
    assert len({app.identity for app in apps}) == len(apps)
    writes = [
        create(put=[(INBOX, n, b"")], name=str(n), due_at=1, needs_worker=True) for n in range(4)
    ]
    claims = [Claim(ClaimKey("order", "e1", n, "h"), 1, False) for n in range(4)]
    for app, write, claim in zip(apps, writes, claims, strict=True):
        await app.commit(write)
        await app.write_claims([claim], [])
    await apps[3].commit(deleting(writes[3]))
    for n, app in enumerate(apps[:3]):
        row = writes[n].summary
        assert await app.load("order", [INBOX]) == (row, {INBOX: {n: b""}})
        assert await app.find(Query(), None, 9) == [row]
        assert await app.newest(Query(), None, 9) == [row]
        assert await app.counts() == {(Status.RUNNING, None): 1}
        assert await app.due(ALL_SHARDS, 1, None, 9) == [row]
        assert await app.needing_worker(ALL_SHARDS, None, 9) == [row]
        assert await app.claims("order") == [claims[n]]


@shared_stores
async def test_replicas_that_write_the_same_instances_lose_no_update(connect):
    replicas = await asyncio.gather(connect(), connect())
    assert replicas[0].identity == replicas[1].identity
    ids = [f"i{n}" for n in range(30)]
    previous = dict.fromkeys(ids)
    for version in range(15):
        # In opposite orders, which would deadlock a store that locked rows as they came.
        attempts = [(0, i) for i in ids] + [(1, i) for i in reversed(ids)]
        results = await outcomes(
            *(
                replicas[r].commit(
                    Write(i, previous[i], summary(i, version), put=((HISTORY, version, b"%d" % r),))
                )
                for r, i in attempts
            )
        )
        winners = [attempt for attempt, error in zip(attempts, results, strict=True) if not error]
        assert set(results) == {None, Conflict}
        assert sorted(i for _, i in winners) == sorted(ids)
        for r, i in winners:
            loaded = await replicas[1 - r].load(i, [HISTORY])
            assert loaded.entries[HISTORY][version] == b"%d" % r
            previous[i] = loaded.summary.fence


@shared_stores
async def test_claims_and_deletions_from_two_replicas_do_not_block_each_other(connect):
    first, second = await connect(), await connect()
    writes = [create(f"i{n:02}") for n in range(40)]
    claims = [Claim(ClaimKey(write.instance_id, "e1", 0, "h"), 1, False) for write in writes]
    for _ in range(10):
        await asyncio.gather(*map(first.commit, writes), first.write_claims(claims, []))
        results = await outcomes(
            *(first.commit(deleting(write)) for write in writes),
            second.write_claims(claims[::-1], []),
            second.write_claims(claims, []),
        )
        assert set(results) == {None}
