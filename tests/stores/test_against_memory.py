"""Any sequence of calls gives the same answers on a real store as on the one in memory."""

import asyncio
import dataclasses
import uuid

import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from perdure.placement import ALL_SHARDS, shard_of
from perdure_sidecar.core.records import Fence, Section, Status, Summary, Write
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


@st.composite
def writes(draw):
    """A write, and whether to give it the fence that will match."""
    instance_id = draw(ids)
    fields = (texts, numbers, texts, statuses, st.none() | texts, reasons)
    times = (numbers, numbers, st.booleans(), maybe_numbers, data)
    row = Summary(instance_id, *draw(st.tuples(*fields, *times)))
    write = Write(
        instance_id,
        draw(st.none() | st.builds(Fence, texts, numbers)),
        None if draw(st.integers(0, 5)) == 5 else row,
        tuple(draw(st.lists(sections, max_size=2))),
        draw(few(sections, numbers)),
        draw(few(sections, numbers, data)),
    )
    return write, draw(st.integers(0, 3)) < 3


FILTERS = {
    "statuses": st.frozensets(statuses),
    "created_from": numbers,
    "created_to": numbers,
    "name": texts,
    "id_prefix": ids | texts,
    "parent_id": texts,
    "stall_reason": reasons,
}


def narrowed(filters):
    """All of the filters together seldom match a row, so each is also tried alone."""
    return [Query(), Query(**filters), *(Query(**{k: v}) for k, v in filters.items())]


rounds = st.tuples(
    st.lists(writes(), min_size=1, max_size=4, unique_by=lambda pair: pair[0].instance_id),
    st.lists(st.builds(Claim, claim_keys, numbers, st.booleans()), max_size=2),
    st.lists(claim_keys, max_size=2),
    st.fixed_dictionaries({}, optional=FILTERS).map(narrowed),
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


@pytest.mark.parametrize("component", ["sqlite", "postgres", "redis"], indirect=True)
@settings(
    max_examples=30,
    derandomize=True,
    deadline=None,
    phases=[Phase.generate],  # Shrinking against a real store outlasts the test's timeout.
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
@given(script=st.lists(rounds, min_size=3, max_size=8))
def test_a_store_agrees_with_the_one_in_memory(component, tmp_path, script):
    async def compare():
        model = MemoryStore()
        app_id = str(uuid.uuid4())
        store = await open_store(*component, data_dir=tmp_path, namespace="n", app_id=app_id)
        try:
            for calls in script:
                assert await play(store, *calls) == await play(model, *calls)
        finally:
            await store.close()

    asyncio.run(compare())
