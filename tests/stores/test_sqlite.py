import asyncio
import os
import sqlite3
import subprocess
import sys
import tempfile
from contextlib import closing
from pathlib import Path

import pytest
import uvloop

from perdure_sidecar.core.records import Section
from perdure_sidecar.stores.opening import open_store
from perdure_sidecar.stores.protocol import Query, StoreUnavailable, StoreUnusable
from perdure_sidecar.stores.sqlite.thread import JobThread
from tests.support.store_records import create, following
from tests.support.waiting import TIMEOUT_SECONDS

HISTORY = Section.HISTORY
PAGE = 4096

CHILD = """
import asyncio, os, resource, sys
from pathlib import Path
from perdure_sidecar.core.records import Section
from perdure_sidecar.stores.opening import open_store
from perdure_sidecar.stores.protocol import *
from perdure_sidecar.stores.sqlite import store as _
from tests.support.store_records import create

def opening():
    return open_store(None, {}, data_dir=Path(sys.argv[1]), namespace="default", app_id="app")

def write(number):
    return create(str(number), [(Section.HISTORY, 0, bytes(20_000))])

def limit_files_to(size):
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, resource.getrlimit(resource.RLIMIT_FSIZE)[1]))

async def main():
%s

asyncio.run(main())
"""


def child(body, data_dir):
    return subprocess.Popen(
        [sys.executable, "-u", "-c", CHILD % body, data_dir],
        cwd=Path(__file__).parents[2],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    )


def sql(path, statement):
    with closing(sqlite3.connect(path, isolation_level=None)) as connection:
        return connection.execute(statement).fetchall()


@pytest.fixture
async def database(opened, tmp_path):
    """The file of an embedded store that holds 200 instances and has been closed."""
    store = await opened(None)
    writes = [create(f"i{n}", [(HISTORY, 0, b"payload %d." % n * 40)]) for n in range(200)]
    await asyncio.gather(*map(store.commit, writes))
    await store.close()
    return tmp_path / "data" / "state.db"


async def test_the_embedded_store_is_private_and_in_wal_mode(database):
    assert database.parent.stat().st_mode & 0o777 == 0o700
    assert database.stat().st_mode & 0o777 == 0o600
    assert sql(database, "PRAGMA journal_mode") == [("wal",)]


async def test_the_writer_syncs_every_commit(opened):
    store = await opened(None)
    connection = store._writer._connection

    def pragmas():
        return [connection.execute(f"PRAGMA {p}").fetchone() for p in ("synchronous", "fullfsync")]

    assert await store._writing.run(pragmas) == [(2,), (1,)]


async def test_a_second_process_is_refused_until_the_first_is_killed(opened, tmp_path):
    body = """
    store = await opening()
    for number in range(1_000_000):
        await store.commit(create(str(number)))
        print(number)
    """
    with child(body, tmp_path / "data") as first:
        try:
            assert first.stdout.readline() == "0\n"
            with pytest.raises(StoreUnusable, match=r"in use by another.*--data-dir.*cannot lock"):
                await opened(None, app_id="another")
        finally:
            first.kill()
        acknowledged = first.stdout.read().split("\n")[:-1]
    store = await opened(None, app_id="app")
    stored = {row.instance_id for row in await store.find(Query(), None, 1_000_000)}
    assert stored >= {"0", *acknowledged}


async def test_a_components_file_takes_one_sidecar_of_each_app_by_any_path(opened, tmp_path):
    await opened("state.sqlite", connectionString=tmp_path / "a.db")
    (tmp_path / "link.db").symlink_to(tmp_path / "a.db")
    with pytest.raises(StoreUnusable, match=r"in use by another sidecar.*cannot lock"):
        await opened("state.sqlite", connectionString=tmp_path / "link.db")
    await opened("state.sqlite", connectionString=tmp_path / "a.db", app_id="another")


@pytest.mark.parametrize(
    ("target", "name"),
    [
        ("sub/my #1 100%.db", "sub/my #1 100%.db"),
        ("file:a%20b.db?_pragma=busy_timeout(2000)&_txlock=immediate", "a b.db"),
        ("file://{}/é.db", "é.db"),
        ("file://localhost{}/c.db?mode=rwc", "c.db"),
    ],
)
async def test_connection_strings(opened, tmp_path, monkeypatch, target, name):
    monkeypatch.chdir(tmp_path)
    store = await opened("state.sqlite", connectionString=target.format(tmp_path))
    await store.commit(create())
    assert sql(tmp_path / name, "SELECT instance_id FROM perdure_instances") == [("order",)]


@pytest.mark.parametrize("target", ["", "file:", "file:a.db?mode=ro", "file://host/a.db"])
async def test_bad_connection_strings(opened, target):
    with pytest.raises(StoreUnusable, match="connectionString"):
        await opened("state.sqlite", connectionString=target)


@pytest.mark.parametrize(("disabled", "mode"), [("false", "wal"), ("True", "delete")])
async def test_daprs_tables_in_the_same_file_are_untouched(opened, tmp_path, disabled, mode):
    path = tmp_path / "shared.db"
    for table in ("state", "metadata"):
        sql(path, f"CREATE TABLE {table} AS SELECT 'migrations' AS key, '1' AS value")
    sql(path, "PRAGMA user_version = 7")
    store = await opened("state.sqlite", connectionString=path, disableWAL=disabled)
    await store.commit(write := create())
    assert await store.load("order", [HISTORY]) == (write.summary, {HISTORY: {}})
    foreign = "SELECT name FROM sqlite_master WHERE tbl_name NOT LIKE 'perdure_%'"
    assert sql(path, foreign) == [("state",), ("metadata",)]
    assert sql(path, "SELECT * FROM state, metadata") == [("migrations", "1") * 2]
    assert sql(path, "SELECT * FROM pragma_user_version, pragma_journal_mode") == [(7, mode)]


async def test_reads_and_close_do_not_wait_for_a_stuck_writer(opened, tmp_path, monkeypatch):
    for module in ("group_commit", "sqlite.store"):
        monkeypatch.setattr(f"perdure_sidecar.stores.{module}.CLOSE_GRACE", 0.1)
    store = await opened("state.sqlite", connectionString=tmp_path / "a.db", timeout="1h")
    await store.commit(first := create())
    with closing(sqlite3.connect(tmp_path / "a.db")) as other:
        other.execute("BEGIN IMMEDIATE")
        stuck = asyncio.create_task(store.commit(following(first)))
        for _ in range(20):
            assert (await store.load("order", [HISTORY])).summary == first.summary
            assert await store.find(Query(), None, 5) == [first.summary]
        await store.close()
        with pytest.raises(StoreUnavailable, match="closed"):
            await stuck


def test_an_event_loop_that_never_idles_does_not_starve_the_threads(tmp_path):
    async def scenario():
        store = await open_store(None, {}, data_dir=tmp_path, namespace="n", app_id="a")

        async def work():
            for number in range(20):
                await store.commit(write := create(str(number)))
                assert (await store.load(str(number), [HISTORY])).summary == write.summary

        working = asyncio.create_task(work())
        while not working.done():
            sum(range(50_000))
            await asyncio.sleep(0)
        await store.close()
        await working

    uvloop.run(scenario())


async def test_a_commit_gives_up_on_a_file_that_stays_locked(opened, tmp_path):
    store = await opened("state.sqlite", connectionString=tmp_path / "a.db", timeout="2s")
    with closing(sqlite3.connect(tmp_path / "a.db")) as other:
        other.execute("BEGIN IMMEDIATE")
        with pytest.raises(StoreUnavailable, match="locked"):
            await store.commit(create())
    await store.commit(create("later"))


async def test_a_file_that_cannot_grow_loses_nothing_and_needs_no_restart(opened, tmp_path):
    body = """
    room = resource.getrlimit(resource.RLIMIT_FSIZE)[0]
    limit_files_to(0)
    try:
        await opening()
    except StoreUnavailable as error:
        print(error)
    limit_files_to(room)
    store = await opening()
    limit_files_to(400_000)
    numbers, failures = [], []
    for number in range(100):
        try:
            await store.commit(write(number))
            numbers.append(number)
        except StoreUnavailable as error:
            failures.append(error)
    assert await store.load("0", [Section.HISTORY])
    print(failures[-1])
    limit_files_to(room)
    await store.commit(write(100))
    print(*numbers, 100)
    os._exit(0)
    """
    at_open, later, numbers = child(body, tmp_path / "data").communicate()[0].splitlines()
    for message in (at_open, later):
        assert "full" in message
        assert "Free some space" in message
    assert 2 < len(numbers.split()) < 100
    store = await opened(None, app_id="app")
    for number in numbers.split():
        assert (await store.load(number, [HISTORY])).entries[HISTORY] == {0: bytes(20_000)}
    assert sql(tmp_path / "data" / "state.db", "PRAGMA integrity_check") == [("ok",)]


def test_a_purge_that_needs_little_room_succeeds_beside_a_write_that_finds_none(tmp_path):
    body = """
    from tests.support.store_records import deleting
    store = await opening()
    await store.commit(large := create("large", [(Section.HISTORY, 0, bytes(2_000_000))]))
    await store.close()
    store = await opening()
    def pragma(text):
        return store._writing.run(lambda: store._writer._connection.execute(text).fetchone())
    await pragma("PRAGMA secure_delete = ON")
    limit_files_to(200_000)
    writes = [create("new", large.put), deleting(large)]
    results = await asyncio.gather(*map(store.commit, writes), return_exceptions=True)
    print(*(type(result).__name__ for result in results), await store.load("large", ()))
    print(*await pragma("PRAGMA secure_delete"))
    os._exit(0)
    """
    printed = child(body, tmp_path / "data").communicate()[0]
    assert printed.split() == ["StoreFull", "NoneType", "None", "1"]


async def test_a_full_database_rolls_back_the_whole_of_a_large_write(opened):
    store = await opened(None)

    def limit_pages(count):
        pragma = f"PRAGMA max_page_count = {count}"
        return store._writing.run(lambda: store._writer._connection.execute(pragma).fetchall())

    await store.commit(first := create())
    await limit_pages(300)
    large = following(first, put=[(HISTORY, n, bytes(1000)) for n in range(2000)])
    with pytest.raises(StoreUnavailable, match=r"disk .* is full\. Nothing committed is lost"):
        await store.commit(large)
    assert await store.load("order", [HISTORY]) == (first.summary, {HISTORY: {}})
    await limit_pages(100_000)
    await store.commit(large)
    assert len((await store.load("order", [HISTORY])).entries[HISTORY]) == 2000


DAMAGE = {
    "text": lambda data: b"not a database\n" * 100,
    "empty": lambda data: b"",
    "one byte": lambda data: data[:1],
    "half": lambda data: data[: len(data) // PAGE // 2 * PAGE],
    "short by a little": lambda data: data[:-100],
    "no header": lambda data: bytes(100) + data[100:],
    "only a header": lambda data: data[:PAGE] + bytes(len(data) - PAGE),
}


@pytest.mark.parametrize("damage", DAMAGE)
async def test_a_damaged_file_is_refused_and_left_alone(opened, database, damage):
    database.write_bytes(damaged := DAMAGE[damage](database.read_bytes()))
    with pytest.raises(StoreUnusable, match=r"state\.db is corrupt.*Restore it"):
        await opened(None)
    assert database.read_bytes() == damaged


async def test_a_log_without_its_database_is_not_discarded(opened, tmp_path):
    (log := tmp_path / "a.db-wal").write_bytes(b"the only copy")
    with pytest.raises(StoreUnusable, match="-wal file"):
        await opened("state.sqlite", connectionString=tmp_path / "a.db")
    assert log.read_bytes() == b"the only copy"


async def test_damage_met_later_hurts_only_the_instances_that_it_touches(opened, database):
    data = bytearray(database.read_bytes())
    start = data.index(b"payload 100.") // PAGE * PAGE
    data[start : start + PAGE] = bytes(PAGE)
    database.write_bytes(data)
    store = await opened(None)
    with pytest.raises(StoreUnavailable, match=r"corrupt.*Restore it"):
        await store.load("i100", [HISTORY])
    writes = [following(create(i), clear=(HISTORY,)) for i in ("i0", "i100", "i199")]
    results = await asyncio.gather(*map(store.commit, writes), return_exceptions=True)
    assert [result and type(result) for result in results] == [None, StoreUnavailable, None]


async def test_nothing_is_acknowledged_into_a_file_that_has_gone(opened, database):
    store = await opened(None)
    moved = database.parent.rename(database.parent.with_name("moved"))
    with pytest.raises(StoreUnavailable, match="deleted, moved or replaced"):
        await store.commit(create())
    moved.rename(database.parent)
    await store.commit(create())


async def test_a_newer_format_is_refused(opened, database):
    sql(database, "UPDATE perdure_format SET version = 2")
    before = database.read_bytes()
    with pytest.raises(StoreUnusable, match=r"format 2.*Upgrade Perdure"):
        await opened(None)
    assert database.read_bytes() == before


@pytest.mark.parametrize("below", ["", "deeper"])
async def test_a_data_directory_that_is_a_file(opened, tmp_path, below):
    (tmp_path / "file").write_text("mine")
    with pytest.raises(StoreUnusable, match=r"not a directory.*--data-dir"):
        await opened(None, data_dir=tmp_path / "file" / below)


async def test_a_database_that_is_a_directory(opened, tmp_path):
    with pytest.raises(StoreUnusable, match="is a directory"):
        await opened("state.sqlite", connectionString=tmp_path)


@pytest.mark.parametrize("read_only", ["directory", "parent", "database"])
def test_a_place_that_cannot_be_written_to(read_only):
    body = f"""
    if os.geteuid() == 0:
        os.chown(sys.argv[1], 65534, 65534)
        os.setuid(65534)
    if {read_only == "database"}:
        await (await opening()).close()
        os.chmod(sys.argv[1] + "/state.db", 0o400)
    else:
        os.chmod(sys.argv[1], 0o500)
        sys.argv[1] += {"/data" if read_only == "parent" else ""!r}
    try:
        await opening()
    except StoreUnusable as error:
        print(error)
    """
    # Root can write anywhere, so the child becomes a user, who cannot enter pytest's directories.
    with tempfile.TemporaryDirectory(dir="/tmp" if os.geteuid() == 0 else None) as directory:
        message = child(body, directory).communicate()[0]
    assert "cannot be opened for writing" in message
    assert "--data-dir" in message


@pytest.mark.parametrize("fault", [SystemExit, StopIteration])
async def test_a_job_that_raises_what_no_future_can_carry_fails_alone(fault):
    def broken():
        raise fault

    thread = JobThread("test")
    jobs = asyncio.gather(thread.run(broken), thread.finish(lambda: 7), return_exceptions=True)
    first, second = await asyncio.wait_for(jobs, TIMEOUT_SECONDS)
    assert (type(first.__cause__), second) == (fault, 7)
