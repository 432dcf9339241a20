"""Tables that the first release created, and a move to another server by logical replication."""

import asyncio
import re
import subprocess
import sys
from functools import cache

import asyncpg
import pytest

from perdure_sidecar.core.records import Section, Status
from perdure_sidecar.stores.postgres import migrations
from perdure_sidecar.stores.protocol import Claim, ClaimKey, Conflict, Query, StoreUnavailable
from tests.compatibility.trees import program_of, released_tree
from tests.support import app
from tests.support.cluster import state_store
from tests.support.deployment import Deployment
from tests.support.hub import Hub
from tests.support.proxy import Proxy
from tests.support.scale import sized
from tests.support.sdk import workers
from tests.support.servers import Postgres
from tests.support.sidecar import Sidecar
from tests.support.store_records import create, deleting, following
from tests.support.waiting import TIMEOUT_SECONDS, eventually

KIND = "state.postgresql"
HISTORY = Section.HISTORY
RESET_SEQUENCE = "ALTER TABLE perdure_instances ALTER instance RESTART"
INDEX_IS_VALID = "SELECT indisvalid FROM pg_index WHERE indexrelid = to_regclass('perdure_numbers')"


@pytest.fixture(autouse=True)
def quick_retries(monkeypatch):
    monkeypatch.setattr(migrations, "SOONEST_RETRY", 0.02)
    monkeypatch.setattr(migrations, "LATEST_RETRY", 0.1)


@cache
def released_definitions():
    script = (
        "import sys; sys.path[:0] = [sys.argv[1] + '/common', sys.argv[1] + '/sidecar'];"
        "from types import SimpleNamespace;"
        "from perdure_sidecar.stores.postgres import schema as s;"
        "print((s._TABLES + s._PROCEDURES).format(version=1, preamble=s._PREAMBLE, listed=s.LISTED,"
        "period=s.PERIOD, **s.names(SimpleNamespace(schema=None, prefix=''))))"
    )
    return subprocess.check_output([sys.executable, "-c", script, released_tree()], text=True)


@pytest.fixture
def released(postgres):
    """A database with the tables and procedures of the first release."""
    postgres.sql(released_definitions(), database := postgres.new_database())
    return database


@pytest.fixture(scope="module")
def publisher(tmp_path_factory):
    with Postgres(tmp_path_factory.mktemp("publisher"), wal_level="logical") as server:
        yield server


async def until(condition):
    async with asyncio.timeout(TIMEOUT_SECONDS):
        while not condition():  # noqa: ASYNC110
            await asyncio.sleep(0.02)


async def migrated(*stores):
    await until(lambda: not any(store._migrator.pending for store in stores))


async def add(store, *ids):
    """Each instance's history is its own id."""
    writes = [create(i, put=[(HISTORY, 0, i.encode())]) for i in ids]
    await asyncio.gather(*map(store.commit, writes))
    return writes


async def assert_whole(store, *ids):
    for instance_id in ids:
        snapshot = await store.load(instance_id, [HISTORY])
        assert snapshot.entries == {HISTORY: {0: instance_id.encode()}}


def limited_user(postgres, database):
    """It may use the tables and no more."""
    name = f"user_of_{database.rpartition('/')[2]}"
    grant = f"GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA public TO {name}"
    postgres.sql(f"CREATE USER {name} PASSWORD 'p'; {grant}", database)
    return {"url": database, "user": name, "password": "p"}


class Move:
    """Copies a database as the PostgreSQL manual describes."""

    def __init__(self, old, source, new):
        self._old, self._source, self._new = old, source, new
        self.target = new.new_database(source.rpartition("/")[2])
        new.restore(old.dump("--schema-only", source), self.target)
        old.sql("CREATE PUBLICATION move FOR ALL TABLES", source)
        new.sql(f"CREATE SUBSCRIPTION move CONNECTION '{source}' PUBLICATION move", self.target)
        copying = "SELECT count(*) FROM pg_subscription_rel WHERE srsubstate NOT IN ('s', 'r')"
        eventually(lambda: new.sql(copying, self.target) == "0")

    def finish(self):
        everything = " UNION ALL ".join(
            f"SELECT t::text FROM perdure_{table} t" for table in ("instances", "entries", "claims")
        )
        rows = f"{everything} ORDER BY 1"
        eventually(lambda: self._new.sql(rows, self.target) == self._old.sql(rows, self._source))
        self._new.sql("DROP SUBSCRIPTION move", self.target)
        assert (
            self._new.sql("SELECT is_called FROM perdure_instances_instance_seq", self.target)
            == "f"
        )


def sidecar_on(directory, database, **settings):
    return Sidecar(directory, components=[state_store(KIND, connectionString=database)], **settings)


def test_the_release_and_its_successor_both_spare_old_workflows_after_a_move(
    publisher, postgres, tmp_path
):
    source, release = publisher.new_database("upgraded"), program_of(released_tree())
    with (
        sidecar_on(tmp_path / "old", source, program=release) as sidecar,
        workers(Deployment([sidecar]), app.register),
        Hub(sidecar.grpc_address) as hub,
    ):
        finished = [hub.start("echo", f"old {n}") for n in range(3)]
        assert [hub.output(i) for i in finished] == ["old 0", "old 1", "old 2"]
        move = Move(publisher, source, postgres)
        waiting = [hub.start("wait") for _ in range(3)]
        for instance_id in waiting:
            hub.reaches(instance_id, "RUNNING")
        histories = {i: hub.history(i) for i in finished + waiting}
    move.finish()

    for name, settings in (("upgrade", {}), ("rollback", {"program": release})):
        with (
            sidecar_on(tmp_path / name, move.target, **settings) as sidecar,
            workers(Deployment([sidecar]), app.register),
            Hub(sidecar.grpc_address) as hub,
        ):
            for number in range(3):
                assert hub.output(new := hub.start("echo", number)) == number
                assert hub.purge(new) == 1
            assert {i: hub.history(i) for i in histories} == histories
            hub.raise_event(woken := waiting.pop(), "go", name)
            assert hub.output(woken) == name
            del histories[woken]
            eventually(lambda: postgres.sql(INDEX_IS_VALID, move.target) == "t")


async def test_a_store_that_only_reconnects_after_a_move_overwrites_nothing(
    opened, publisher, postgres
):
    source = publisher.new_database("reconnected")
    with Proxy(publisher.port) as proxy:
        store = await opened(KIND, url=source.replace(publisher.address, proxy.address))
        old = await add(store, *"abcdef")
        move = Move(publisher, source, postgres)
        # A published table refuses updates and deletions unless it has a replica identity.
        key = ClaimKey("a", "e1", 0, "host")
        for beat in (1, 2):
            await store.write_claims([Claim(key, beat, False)], [])
        await store.write_claims([], [key])
        await store.commit(changed := following(old[0], put=[(HISTORY, 0, b"a")]))
        await store.commit(deleting(old[1]))
        move.finish()

        proxy.redirect(postgres.port)
        await until(lambda: all(link.is_closed() for link, _ in store._pool._idle))

        new = await add(store, *"uvwxyz")
        await assert_whole(store, *"acdefuvwxyz")
        with pytest.raises(Conflict):
            await add(store, "c")
        await asyncio.gather(*(store.commit(deleting(write)) for write in new))
        await store.commit(following(changed))
        await assert_whole(store, *"acdef")
        assert postgres.sql("SELECT max(version) FROM perdure_instances", move.target) == "3"


async def test_replicas_without_privileges_skip_used_numbers_together_and_repeatedly(
    opened, postgres
):
    database = postgres.new_database()
    owner = await opened(KIND, url=database)
    await owner.commit(create("without entries"))
    user = limited_user(postgres, database)
    replicas, ids = [await opened(KIND, **user) for _ in range(3)], []
    for move in range(3):
        postgres.sql(RESET_SEQUENCE, database)
        batches = [[f"{move}-{r}-{n}" for n in range(30)] for r in range(3)]
        await asyncio.gather(*(add(r, *batch) for r, batch in zip(replicas, batches, strict=True)))
        ids += (i for batch in batches for i in batch)
    await assert_whole(owner, *ids)
    assert (await owner.load("without entries", [HISTORY])).entries == {HISTORY: {}}


@pytest.mark.parametrize("pooled", [False, True], ids=["direct", "pgbouncer"])
async def test_replicas_migrate_at_once_to_what_a_new_database_gets(
    opened, postgres, pgbouncer, released, pooled, caplog
):
    url = pgbouncer.through(released) if pooled else released
    await migrated(*await asyncio.gather(*(opened(KIND, url=url) for _ in range(4))))
    await opened(KIND, url=(fresh := postgres.new_database()))
    assert postgres.dump("--schema-only", released) == postgres.dump("--schema-only", fresh)
    assert not caplog.records


async def test_building_the_index_holds_up_no_start_or_write_and_survives_an_interruption(
    opened, postgres, released
):
    # The build has to wait for this transaction, so it lasts as long as the test likes.
    holder = await asyncpg.connect(released)
    await holder.execute("BEGIN; LOCK perdure_instances IN ROW EXCLUSIVE MODE")
    first = await opened(KIND, url=released)
    await until(lambda: postgres.sql(INDEX_IS_VALID, released) == "f")
    second = await opened(KIND, url=released)
    await add(first, "a")
    await add(second, "b")
    assert (
        postgres.sql("SELECT pg_terminate_backend(pid) FROM pg_stat_progress_create_index") == "t"
    )
    await add(first, "c")
    await holder.close()
    await migrated(first, second)
    assert postgres.sql(INDEX_IS_VALID, released) == "t"
    await assert_whole(second, *"abc")


async def test_ends_are_found_before_during_and_after_their_migration(
    opened, postgres, released, monkeypatch
):
    with monkeypatch.context() as as_released:
        as_released.setattr(migrations, "MIGRATIONS", (migrations.UNIQUE_NUMBERS,))
        await migrated(earlier := await opened(KIND, url=released))
    count = sized(usual=3, full=400) * migrations.ROWS_PER_BATCH
    postgres.sql(
        "INSERT INTO perdure_instances OVERRIDING SYSTEM VALUE SELECT -n, 1, 0, "
        "convert_to('old-' || n, 'UTF8'), 'e', 1, 'wf', n % 2 * 2 + 1, NULL, NULL, 0, n, false, "
        f"NULL, '' FROM generate_series(1, {count}) n",
        released,
    )
    ended = Query(by_end=True)
    # A backup holds this lock, which keeps the column from being added.
    holder = await asyncpg.connect(released)
    await holder.execute("BEGIN; LOCK perdure_instances IN ACCESS SHARE MODE")
    store = await opened(KIND, url=released)
    await until(lambda: postgres.sql("SELECT count(*) FROM pg_locks WHERE NOT granted") != "0")
    await earlier.commit(create("before", status=Status.FAILED, updated_at=count + 1))
    assert await store.tally(ended, None) == {None: count + 1}
    await holder.close()
    while store._migrator.pending:
        await earlier.commit(write := create(f"during-{(count := count + 1)}"))
        await earlier.commit(following(write, status=Status.COMPLETED, updated_at=0))
    await earlier.commit(create("after", status=Status.TERMINATED, updated_at=2**40))

    assert await store.tally(ended, None) == {None: count + 2}
    assert [row.instance_id for row in await store.newest(ended, None, 2)] == ["after", "before"]
    differing = "SELECT count(*) FROM perdure_instances WHERE ended_at IS DISTINCT FROM updated_at"
    assert postgres.sql(differing, released) == "0"


async def test_the_index_of_ends_leaves_a_running_workflows_writes_out_of_every_index(
    opened, postgres
):
    store = await opened(KIND, url=(database := postgres.new_database()))
    await store.commit(write := create(needs_worker=True))
    for step in range(1, 6):
        await store.commit(write := following(write, updated_at=step))
    await store.close()  # A session reports its statistics when it ends.
    in_place = "SELECT n_tup_hot_upd FROM pg_stat_user_tables WHERE relname = 'perdure_instances'"
    await until(lambda: postgres.sql(in_place, database) == "5")


async def test_a_user_that_may_not_migrate_is_told_what_to_do_and_overwrites_nothing(
    opened, postgres, released, caplog
):
    store = await opened(KIND, **limited_user(postgres, released))
    assert "Run one sidecar once as the user that owns" in caplog.text
    first, *_ = await add(store, *"abc")
    postgres.sql(RESET_SEQUENCE, released)
    refusal, change = await asyncio.gather(
        store.commit(create("x")), store.commit(following(first)), return_exceptions=True
    )
    assert (type(refusal), change) == (StoreUnavailable, None)
    assert re.search("would overwrite.*user that owns", str(refusal))

    await opened(KIND, url=released)
    await add(store, "x")
    await migrated(store)
    await assert_whole(store, *"abcx")
    assert postgres.sql("SELECT count(*) FROM perdure_instances", released) == "4"


async def test_workflows_that_were_mixed_up_already_are_named_and_the_rest_go_on(
    opened, postgres, released, caplog, monkeypatch
):
    with monkeypatch.context() as as_released:
        as_released.setattr(migrations, "MIGRATIONS", ())
        earlier = await opened(KIND, url=released)
    [victim] = await add(earlier, "victim")
    await add(earlier, "sound", "also sound")
    postgres.sql(RESET_SEQUENCE, released)
    [intruder] = await add(earlier, "intruder")
    assert (await earlier.load("victim", [HISTORY])).entries == {HISTORY: {0: b"intruder"}}

    store = await opened(KIND, url=released)
    await until(lambda: caplog.records)
    assert re.search("2 workflows.*'victim' of default/app.*'intruder'.*purge them", caplog.text)
    assert "sound'" not in caplog.text
    await add(store, "new", "newer")
    for write in (victim, intruder):
        await store.commit(deleting(write))
    await migrated(store)
    await assert_whole(store, "sound", "also sound", "new", "newer")
