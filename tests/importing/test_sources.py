"""What every source has to do, on each of the four real stores."""

import asyncio
import json
import sqlite3
from contextlib import closing

import pytest

from perdure.wire import taskhub_pb2 as pb
from perdure_sidecar.core.instance import Detail
from perdure_sidecar.core.policy import Policy
from perdure_sidecar.core.records import Section
from perdure_sidecar.importing import importer
from perdure_sidecar.importing.importer import Skipped, SourceChanging
from perdure_sidecar.importing.sources import postgres, redis, sqlite
from perdure_sidecar.importing.sources.protocol import NoDaprState
from perdure_sidecar.stores.memory import MemoryStore
from perdure_sidecar.stores.protocol import Query, StoreUnusable
from tests.importing.dapr_stores import INSTANCES, key
from tests.importing.running import run_import

IDS = sorted(instance["id"] for instance in INSTANCES)
START = pb.HistoryEvent(executionStarted={"name": "quick"}).SerializeToString()


def pending(instance_id, **where):
    return {
        key(instance_id, "metadata", **where): b"\x08\x01\x18\x01",
        key(instance_id, "inbox-000000", **where): START,
    }


async def ids_in(store):
    return sorted(row.instance_id for row in await store.find(Query(), None, 1000))


@pytest.fixture
def store():
    return MemoryStore()


@pytest.mark.parametrize(
    "dapr",
    ["sqlite:actors", "postgres-v1:shop.actors", "postgres-v2:shop.my_state", "redis"],
    indirect=True,
)
async def test_it_finds_every_instance_in_the_components_table(dapr, store, monkeypatch):
    for module in (sqlite, postgres, redis):
        monkeypatch.setattr(module, "KEYS_PER_SCAN", 7)
    monkeypatch.setattr(importer, "KEYS_PER_READ", 2)

    _, problems = await run_import(dapr.component(), store)

    assert (await ids_in(store), problems) == (IDS, {})


async def test_no_character_of_a_name_is_a_wildcard(dapr, store):
    where = {"app_id": "s_o%*?[h]\\'", "namespace": "[d]*"}
    ids = ["%", "*", "_", "a||metadata", "a||b", "it's", "\\", "日本語", "a", "A", "a "]
    dapr.put({name: value for each in ids for name, value in pending(each, **where).items()})
    dapr.put(pending("other", app_id="shop*?h'", namespace="default"))
    dapr.put({key("a", "metadata", **where).replace(".workflow", ".activity"): b"\xff"})

    _, problems = await run_import(dapr.component(), store, policy=Policy(**where))
    assert (await ids_in(store), problems) == (sorted(ids), {})
    for app_id in ("sho_", "sho?", "%", "*", "SHOP"):
        tally, _ = await run_import(dapr.component(), store, policy=Policy(app_id))
        assert not tally.copied


async def test_it_reads_what_dapr_1_14_left(dapr, store):
    metadata = {"InboxLength": 0, "HistoryLength": 3, "Generation": 1}
    rows = {key("event", "metadata"): metadata, key("event", "customStatus"): "old ✓"}
    dapr.put({name: json.dumps(value).encode() for name, value in rows.items()}, binary=False)

    _, problems = await run_import(dapr.component(), store)

    snapshot = await store.load("event", [Section.DETAILS])
    assert snapshot.entries[Section.DETAILS][Detail.CUSTOM_STATUS].decode() == "old ✓"
    assert problems == {}


async def test_unreadable_instances_are_reported_and_the_rest_go_on(dapr, store):
    damage = {
        ("event", "history-000001"): (None, "its row history-000001 is missing"),
        ("inbox", "inbox-000001"): (None, "its row inbox-000001 is missing"),
        ("failed", "history-000002"): (b"\xff\xff", "history-000002 cannot be decoded"),
        ("reused", "history-000000"): (b"", "holds no event of a kind"),
        ("patched", "metadata"): (b"\x10\xff\xff\xff\xff\x0f", "the limit is 200,000"),
        ("answered", "metadata"): (b"", "none of its rows is its start event"),
        ("versioned", "metadata"): (b'{"InboxLength": -1}', "metadata cannot be decoded"),
        ("suspended", "customStatus"): (b'"\\ud800"', "customStatus cannot be decoded"),
        ("x" * 1025, "metadata"): (b"", "its ID has 1,025 bytes"),
    }
    dapr.put({key(*row): value for row, (value, _) in damage.items()})

    tally, problems = await run_import(dapr.component(), store)

    for (instance_id, _), (_, expected) in damage.items():
        assert expected in problems[instance_id]
    assert await ids_in(store) == [each for each in IDS if each not in problems]
    assert tally.failed == len(damage)


@pytest.mark.parametrize("dapr", ["sqlite", "redis"], indirect=True)
async def test_rows_that_daprd_cannot_have_written_fail_only_their_instances(dapr, store):
    odd = key("\udcff", "metadata").encode(errors="surrogateescape")
    if dapr.type == "state.redis":
        with dapr.client() as client:
            client.set(key("event", "metadata"), "text")
            client.hset(odd, "data", "")
    else:
        dapr.put({key("event", "metadata"): b""})
        with closing(sqlite3.connect(dapr.path)) as database, database:
            database.execute("UPDATE state SET value = '?' WHERE key LIKE '%||event||metadata'")
            database.execute("INSERT INTO state VALUES (CAST(? AS TEXT), '', 1, '', 0, 0)", [odd])

    tally, problems = await run_import(dapr.component(), store)

    assert (set(problems), tally.copied.total()) == ({"event", "\udcff"}, 24)


async def test_a_source_that_changes_is_refused_before_anything_is_written(
    dapr, store, monkeypatch
):
    sleep = asyncio.sleep

    async def save_meanwhile(seconds):
        if seconds == importer.QUIET_SECONDS:  # A save need not change the lengths.
            dapr.put({key("event", "metadata"): b"\x10\x03\x18\x01"})
        await sleep(0)

    monkeypatch.setattr(importer, "QUIET_SECONDS", 1234)
    monkeypatch.setattr(asyncio, "sleep", save_meanwhile)

    with pytest.raises(SourceChanging, match="Stop every daprd"):
        await run_import(dapr.component(), store)

    assert await store.load("event", ()) is None


async def test_a_source_that_begins_to_change_later_fails_the_run(dapr, store):
    at = {"Importing": lambda: dapr.put({key("completed", "metadata"): None})}

    with pytest.raises(SourceChanging):
        await run_import(dapr.component(), store, at=at)


async def test_two_runs_at_once_copy_each_instance_once(dapr, store):
    runs = await asyncio.gather(*(run_import(dapr.component(), store) for _ in range(2)))

    assert sum(tally.copied.total() for tally, _ in runs) == len(IDS)
    assert sum(tally.skipped[Skipped.EARLIER] for tally, _ in runs) == len(IDS)


async def test_it_needs_only_the_right_to_read(dapr, store):
    if dapr.type == "state.sqlite":
        login = {"connectionString": f"file:{dapr.path}?mode=ro"}
    elif dapr.type == "state.redis":
        with dapr.client() as client:
            rights = ("on", ">secret", "~shop||*", "+scan", "+hget", "+select")
            client.execute_command("ACL", "SETUSER", "reader", *rights)
        login = {"redisUsername": "reader", "redisPassword": "secret"}
    else:
        login = {"user": f"reader_{dapr.version}", "password": "secret"}
        dapr.sql(f"CREATE USER {login['user']} PASSWORD 'secret'")
        dapr.sql(f"ALTER USER {login['user']} SET default_transaction_read_only = on")
        with pytest.raises(StoreUnusable, match="that its user may read it"):
            await run_import(dapr.component(**login), store)
        dapr.sql(f"GRANT SELECT ON state TO {login['user']}")

    await run_import(dapr.component(**login), store)

    assert await ids_in(store) == IDS


@pytest.mark.parametrize("dapr", ["sqlite", "postgres-v1", "postgres-v2"], indirect=True)
async def test_a_table_that_is_not_there_is_named(dapr, store):
    with pytest.raises(NoDaprState, match="typo"):
        await run_import(dapr.component(tableName="typo", tablePrefix="typo"), store)
