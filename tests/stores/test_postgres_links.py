"""What may lie between a sidecar and PostgreSQL: PgBouncer, or a firewall that forgets."""

import asyncio
import socket
from contextlib import AsyncExitStack

import asyncpg
import pytest

from perdure_sidecar.core.records import Section
from perdure_sidecar.stores.protocol import Query, StoreUnavailable, StoreUnusable
from tests.support.servers import PgBouncer, Postgres
from tests.support.store_records import create, following

KIND = "state.postgresql"
STATEMENTS = "SELECT count(*) FROM pg_prepared_statements"
CHANGED_SETTINGS = (
    "SELECT name FROM pg_settings "
    "WHERE source = 'session' AND setting <> reset_val AND name <> 'application_name'"
)


def on_connection(store, query):
    return store._pool.run(lambda link: link.fetchval(query))


async def test_nothing_is_left_in_pgbouncers_sessions(opened, postgres, pgbouncer):
    url = pgbouncer.through(postgres.new_database())

    async def use(instance_id):
        store = await opened(KIND, url=url)
        await store.commit(write := create(instance_id, put=[(Section.HISTORY, 0, b"")]))
        for _ in range(5):
            await store.commit(write := following(write))
            assert (await store.load(instance_id, tuple(Section))).summary == write.summary
        assert await store.newest(Query(), None, 1)

    await asyncio.gather(*map(use, "abcdef"))
    async with AsyncExitStack() as stack:
        for _ in range(4):  # An open transaction keeps its session, so this visits them all.
            link = await asyncpg.connect(url, statement_cache_size=0)
            stack.callback(link.terminate)
            await link.execute("BEGIN")
            assert await link.fetchval(STATEMENTS) == 0
            assert await link.fetch(CHANGED_SETTINGS) == []


async def test_the_other_pool_modes(opened, postgres, tmp_path):
    with PgBouncer(tmp_path / "session", postgres, "session") as pooler:
        await (await opened(KIND, url=pooler.connection_string)).commit(first := create())
    with PgBouncer(tmp_path / "statement", postgres, "statement") as pooler:
        store = await opened(KIND, url=pooler.connection_string, queryExecMode="exec")
        await store.commit(following(first))


async def test_a_direct_connection_keeps_its_prepared_statements(opened, postgres):
    store = await opened(KIND, url=postgres.connection_string)
    assert await on_connection(store, STATEMENTS) > 1


async def test_a_pooler_that_went_unnoticed_is_named_and_fails_only_one_call(opened, postgres):
    store = await opened(KIND, url=postgres.connection_string)
    await store.load("order", ())
    await store._pool.run(lambda link: link.execute("DEALLOCATE ALL"))
    with pytest.raises(
        StoreUnavailable, match=r"PgBouncer.*queryExecMode.*max_prepared_statements"
    ):
        await store.load("order", ())
    await store.load("order", ())
    assert await on_connection(store, STATEMENTS) == 0


@pytest.mark.parametrize(
    ("old", "new", "remedy"),
    [("?", "?lock_timeout=5", "ALTER ROLE"), (Postgres.password, "wrong", "user and password")],
)
async def test_what_pgbouncer_refuses_has_a_remedy(opened, pgbouncer, old, new, remedy):
    with pytest.raises(StoreUnusable, match=remedy):
        await opened(KIND, url=f"{pgbouncer.connection_string}?".replace(old, new))


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("", [1, 30, 10, 3, 0]),
        ("keepalives=0", [0, 30, 10, 3, 0]),
        (
            "keepalives_idle=7&keepalives_interval=2&keepalives_count=5&tcp_user_timeout=9000",
            [1, 7, 2, 5, 9000],
        ),
    ],
)
async def test_keep_alive_is_on_and_can_be_tuned(opened, postgres, options, expected):
    store = await opened(KIND, url=f"{postgres.connection_string}?{options}")
    [(connection, _)] = store._pool._idle
    link = connection._transport.get_extra_info("socket")
    tuned = (socket.TCP_KEEPIDLE, socket.TCP_KEEPINTVL, socket.TCP_KEEPCNT, socket.TCP_USER_TIMEOUT)
    found = [link.getsockopt(socket.IPPROTO_TCP, option) for option in tuned]
    assert [link.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE), *found] == expected


async def test_a_keep_alive_that_the_system_refuses_is_named(opened, postgres):
    with pytest.raises(StoreUnusable, match="Lower that keepalives setting"):
        await opened(KIND, url=f"{postgres.connection_string}?keepalives_count=100000")


@pytest.mark.parametrize(
    ("options", "metadata", "sessions"),
    [
        ("", {}, 1),
        ("", {"connectionMaxIdleTime": "1ns"}, 2),
        ("pool_max_conn_idle_time=1ns", {}, 2),
    ],
)
async def test_a_connection_that_was_idle_for_too_long_is_replaced(
    opened, postgres, options, metadata, sessions
):
    store = await opened(KIND, url=f"{postgres.connection_string}?{options}", **metadata)
    used = {await on_connection(store, "SELECT pg_backend_pid()") for _ in range(2)}
    assert len(used) == sessions
