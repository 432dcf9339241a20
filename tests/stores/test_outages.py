"""PostgreSQL and Redis behind a broken network, and through a crash."""

import asyncio

import pytest

from perdure.placement import ALL_SHARDS
from perdure_sidecar.core.records import Section
from perdure_sidecar.stores.protocol import Query, StoreUnavailable, StoreUnreachable
from tests.support.proxy import Proxy
from tests.support.servers import HOST, Postgres, Redis, free_port
from tests.support.store_records import create, following

HISTORY = Section.HISTORY


@pytest.fixture(params=["postgres", "redis"])
def server(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def through(opened):
    def connect(server, address, timeout="60s"):
        if isinstance(server, Redis):
            return opened("state.redis", redisHost=address, readTimeout=timeout)
        target = server.connection_string.replace(server.address, address)
        return opened("state.postgresql", connectionString=target, timeout=timeout)

    return connect


async def retrying(call):
    """With a short timeout, a busy machine can fail a call too."""
    async with asyncio.timeout(90):
        while True:
            try:
                return await call()
            except StoreUnavailable:
                await asyncio.sleep(0.05)


async def test_a_server_that_is_down_is_worth_retrying(server, through):
    address = f"{HOST}:{free_port()}"
    with pytest.raises(StoreUnavailable, match=f"{address}.*Check that it is running") as caught:
        await through(server, address)
    assert Postgres.password not in str(caught.value)


async def test_every_call_ends_when_the_server_goes_silent_and_work_resumes(server, through):
    with Proxy(server.port) as proxy:
        store = await retrying(lambda: through(server, proxy.address, "700ms"))
        proxy.partition()
        results = await asyncio.gather(
            store.commit(create()),
            store.load("order", [HISTORY]),
            store.find(Query(), None, 1),
            store.newest(Query(), None, 1),
            store.counts(),
            store.due(ALL_SHARDS, 1, None, 1),
            store.needing_worker(ALL_SHARDS, None, 1),
            store.claims("order"),
            store.write_claims([], []),
            through(server, proxy.address, "700ms"),
            return_exceptions=True,
        )
        assert list(map(type, results)) == [StoreUnreachable] * 9 + [StoreUnavailable]
        assert all("did not answer" in str(result) for result in results)
        proxy.heal()
        assert await retrying(lambda: store.load("other", ())) is None
        proxy.partition()
        await store.close()


async def test_a_write_whose_reply_is_lost_blocks_nobody_and_is_no_conflict(server, through):
    with Proxy(server.port) as proxy:
        cut_off = await through(server, proxy.address)
        other = await through(server, server.address)
        await cut_off.commit(first := create())
        proxy.hold_replies()
        lost = asyncio.create_task(cut_off.commit(second := following(first)))
        while (await other.load("order", ())).summary != second.summary:
            assert not lost.done()
        await other.commit(third := following(second))
        proxy.cut()
        proxy.heal()
        with pytest.raises(StoreUnavailable):
            await lost
        assert (await cut_off.load("order", ())).summary == third.summary


@pytest.mark.parametrize("kind", [Postgres, Redis])
async def test_what_was_acknowledged_survives_a_kill_of_the_server(kind, through, tmp_path):
    with kind(tmp_path) as server:
        store = await through(server, server.address)
        await store.commit(first := create(put=[(HISTORY, 0, b"kept")]))
        server.kill()
        with pytest.raises(StoreUnavailable):
            await store.commit(following(first))
        with pytest.raises(StoreUnreachable):
            await store.claims("order")
        server.start()
        await store.commit(second := following(first))
        assert await store.load("order", [HISTORY]) == (second.summary, {HISTORY: {0: b"kept"}})
