"""Any sequence of calls gives the same answers on a real store as on the one in memory."""

import asyncio
import dataclasses
import uuid

import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from perdure.placement import ALL_SHARDS, shard_of
from perdure_sidecar.core.records import TERMINAL, Fence, Section, Status, Summary, Write
from perdure_sidecar.stores import listing
from perdure_sidecar.stores.memory import MemoryStore
from perdure_sidecar.stores.opening import open_store
from perdure_sidecar.stores.protocol import Claim, ClaimKey, Conflict, Query

IDS = ["a", "a\0", "b", "\U00010000"]

ids = st.sampled_from(IDS)
texts = st.sampled_from(["", "1", "é\0:"])
numbers = st.sampled_from([-(2**63), -1, 0, 1, 2, 10, 2**60, 2**60 + 1, 2**63 - 1])
maybe_numbers = st.none() | numbers
sections = st.sampled_from(Section)
statuses = st.sampled_from(Status)
reasons = st.sampled_from([None, 0, 3])
data = st.binary(max_size=3)
claim_keys = st.builds(ClaimKey, ids, texts, st.sampled_from([2, 10]), st.just("host"))


def few(*parts):
    return st.lists(st.tuples(*parts), max_size=4).map(tuple)


def write_of(row, expected, deletes, fenced, *changes):
    """A write, and whether to give it the fence that will match."""
    row = row._replace(stall_reason=None) if row.status in TERMINAL else row
    return Write(row.instance_id, expected, None if deletes else row, *changes), fenced


summaries = st.tuples(
    *(ids, texts, numbers, texts, statuses, st.none() | texts, reasons),
    *(numbers, numbers, st.booleans(), maybe_numbers, data),
).map(Summary._make)
writes = st.builds(
    write_of,
    summaries,
    st.none() | st.builds(Fence, texts, numbers),
    st.sampled_from([False] * 5 + [True]),
    st.sampled_from([True] * 3 + [False]),
    st.lists(sections, max_size=2).map(tuple),
    few(sections, numbers),
    few(sections, numbers, data),
)
FILTERS = {
    "statuses": st.frozensets(statuses),
    "created_from": numbers,
    "created_to": numbers,
    "name": texts,
    "id_prefix": ids | texts,
    "parent_id": texts,
    "stall_reason": reasons,
    "ended_from": numbers,
    "ended_to": numbers,
    "by_end": st.just(True),
}


def narrowed(filters):
    """Several filters together seldom match a row, so each is also tried alone."""
    return [Query(**filters), *(Query(**{k: v}) for k, v in filters.items())]


rounds = st.tuples(
    st.lists(writes, min_size=1, max_size=4, unique_by=lambda pair: pair[0].instance_id),
    st.lists(st.builds(Claim, claim_keys, numbers, st.booleans()), max_size=2),
    st.lists(claim_keys, max_size=2),
    st.sets(st.sampled_from(list(FILTERS)), max_size=3)
    .flatmap(lambda names: st.fixed_dictionaries({name: FILTERS[name] for name in sorted(names)}))
    .map(narrowed),
    st.just(ALL_SHARDS) | st.frozensets(ids.map(shard_of)),
    numbers,
    st.integers(1, 4),
)


async def play(store, batch, put, remove, queries, shards, until, limit):
    async def commit(write, fenced):
        if fenced:
            stored = await store.load(write.instance_id, ())
            write = dataclasses.replace(write, expected=stored and stored.summary.fence)
        return write

    ready = [await commit(*pair) for pair in batch]
    results = await asyncio.gather(*map(store.commit, ready), return_exceptions=True)
    seen = [isinstance(result, Conflict) or result for result in results]
    await store.write_claims(put, remove)
    for instance_id in IDS:
        seen += [await store.load(instance_id, Section), await store.claims(instance_id)]
    for query in queries:
        seen += [await store.find(query, after, limit) for after in (None, IDS[0])]
        seen += [await store.newest(query, after, limit) for after in (None, (until, IDS[1]))]
        seen += [sorted((await store.tally(query, by)).items()) for by in (None, "name")]
    for only in (None, batch[0][0].summary and batch[0][0].summary.status):
        seen.append(sorted(map(repr, (await store.counts(only)).items())))
    for fetch in (
        lambda *page: store.due(shards, until, *page),
        lambda *page: store.needing_worker(shards, *page),
    ):
        seen.append(page := await fetch(None, limit))
        if page:
            seen.append(await fetch(page[0], limit))
    return list(map(repr, seen))  # Unlike equality, this also compares types and order.


async def empty(store):
    snapshots = [await store.load(instance_id, ()) for instance_id in IDS]
    deletions = (Write(i, s and s.summary.fence, None) for i, s in zip(IDS, snapshots, strict=True))
    await asyncio.gather(*map(store.commit, deletions))


@pytest.fixture
def loop_and_stores(postgres, redis, tmp_path, monkeypatch):
    monkeypatch.setattr(listing, "FEW_IDS", 1)
    components = [
        (None, {}),
        ("state.postgresql", {"connectionstring": postgres.connection_string}),
        ("state.redis", {"redishost": redis.address}),
    ]
    app = {"data_dir": tmp_path, "namespace": "n", "app_id": str(uuid.uuid4())}
    with asyncio.Runner() as runner:
        stores = [runner.run(open_store(*component, **app)) for component in components]
        yield runner.run, stores
        for store in stores:
            runner.run(store.close())


@settings(
    max_examples=30,
    derandomize=True,
    deadline=None,
    phases=[Phase.generate],  # Shrinking against a real store outlasts the test's timeout.
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
@given(script=st.lists(rounds, min_size=3, max_size=8))
def test_every_store_agrees_with_the_one_in_memory(loop_and_stores, script):
    """One test for all of them, since drawing a script costs as much as playing it."""
    run, stores = loop_and_stores

    async def compare():
        model = MemoryStore()
        await asyncio.gather(*map(empty, stores))
        for calls in script:
            expected = await play(model, *calls)
            answers = await asyncio.gather(*(play(store, *calls) for store in stores))
            for store, seen in zip(stores, answers, strict=True):
                assert seen == expected, type(store).__name__

    run(compare())
