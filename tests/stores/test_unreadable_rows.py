"""A row that cannot be read is reported, and hides no other row."""

import sqlite3
import uuid
from contextlib import closing
from functools import partial
from types import SimpleNamespace

import pytest
from redis import Redis as Client

from perdure.clock import SystemClock
from perdure.metrics import Registry
from perdure.placement import ALL_SHARDS
from perdure.wire import state_pb2 as st
from perdure.wire import taskhub_pb2 as pb
from perdure_sidecar.core.instance import FORMAT
from perdure_sidecar.core.records import Section, Status, Write
from perdure_sidecar.core.restore import restore
from perdure_sidecar.payloads.encryption import AesCipher, EncryptedStore
from perdure_sidecar.stores.checking import WARNING_INTERVAL_SECONDS, CheckedStore
from perdure_sidecar.stores.protocol import Claim, ClaimKey, Query, StoreUnavailable
from tests.support.servers import HOST
from tests.support.store_records import EVERYTHING, create, following
from tests.support.unreadable_rows import UNREADABLE, make_unreadable

HEADER = st.Header(format=FORMAT).SerializeToString()
IDS, DAMAGED = "abcdefg", "bcde"
"""In pages of two, a damaged row comes first in one page and last in one, and two fill a third."""

COLUMN_DAMAGE = [
    ("memory", "status"),
    ("memory", "name"),
    ("sqlite", "status = 99"),
    ("sqlite", "name = CAST(x'ff' AS TEXT)"),
    ("sqlite", "updated_at = 'x', stall_reason = CAST(x'ff' AS TEXT)"),
    ("sqlite", "header = 7"),
    ("postgres", "status = 99"),
    ("postgres", r"name = '\xff'"),
    ("redis", "HSET summary [1,"),
    ("redis", "HSET summary 7"),
    ("redis", "HDEL summary"),
    ("redis", "HDEL header"),
]
FENCE_DAMAGE = [
    ("memory", "version"),
    ("sqlite", "version = 'x'"),
    ("postgres", r"execution_id = '\xff'"),
    ("redis", "HDEL summary fence"),
]
ORDER_DAMAGE = [
    ("sqlite", "instance_id = instance_id || CAST(x'ff' AS TEXT)"),
    ("sqlite", "created_at = created_at + 0.5, due_at = due_at + 0.5"),
    ("postgres", r"instance_id = instance_id || '\xff'"),
    ("redis", "HDEL summary created due"),
    ("redis", "SET x"),
]
cases = partial(pytest.mark.parametrize, ("component", "damage"), indirect=["component"])


@pytest.fixture
async def lab(request, component, connect):
    """A store of seven instances, wrapped as a sidecar wraps it, and a way to edit its rows."""
    (kind, metadata), app_id = component, f"app-{uuid.uuid4()}"
    raw, registry, clock = await connect(app_id=app_id), Registry(), SimpleNamespace(now=0)
    checked = CheckedStore(raw, SimpleNamespace(monotonic=lambda: clock.now), registry)
    store = EncryptedStore(checked, AesCipher(bytes(16)), SystemClock())
    writes = {
        i: create(i, [(Section.INBOX, 1, b"")], created_at=n, due_at=n, needs_worker=True)
        for n, i in enumerate(IDS)
    }
    for instance_id, write in writes.items():
        await store.commit(write)
        writes[instance_id] = following(write, header=HEADER)
        await store.commit(writes[instance_id])

    def edit(change, ids=DAMAGED, table="instances"):
        if kind == "state.in-memory":
            for instance_id in ids:
                make_unreadable(raw, instance_id, change)
        elif kind == "state.redis":
            command, *arguments = change.split()
            key = {"instances": "instance", "entries": "entries:1"}.get(table, table)
            with Client(HOST, request.getfixturevalue("redis").port) as client:
                for i in ids:
                    client.execute_command(
                        command, f"perdure:default:{app_id}:{key}:{i}", *arguments
                    )
        else:
            where = (
                f"app = (SELECT app FROM perdure_apps WHERE app_id = '{app_id}') "
                f"AND instance_id IN ({', '.join(map(repr, ids))})"
            )
            if table == "entries":
                where = f"instance IN (SELECT instance FROM perdure_instances WHERE {where})"
            update = f"UPDATE perdure_{table} SET {change} WHERE {where}"
            if kind == "state.postgresql":
                request.getfixturevalue("postgres").sql(update)
            else:
                with closing(sqlite3.connect(metadata["connectionstring"])) as database, database:
                    database.execute(update)

    def counted(cause):
        [metric] = registry.collect()
        return next(sample.value for sample in metric.samples if sample.labels["cause"] == cause)

    return SimpleNamespace(store=store, edit=edit, counted=counted, writes=writes, clock=clock)


async def walk(fetch, cursor=lambda row: row):
    found = list(page := await fetch(None, 2))
    while len(page) == 2:
        found += (page := await fetch(cursor(page[-1]), 2))
        assert len(found) <= len(IDS), "the cursor does not advance"
    return "".join(row.instance_id for row in found)


async def sweeps(store):
    return {
        await walk(partial(store.due, ALL_SHARDS, 100)),
        await walk(partial(store.needing_worker, ALL_SHARDS)),
    }


async def listings(store):
    newest = await walk(partial(store.newest, Query()), lambda r: (r.created_at, r.instance_id))
    return {await walk(partial(store.find, Query()), lambda r: r.instance_id), newest[::-1]}


@cases(COLUMN_DAMAGE)
async def test_a_damaged_row_is_a_stalled_instance_that_can_be_deleted(lab, damage, caplog):
    lab.edit(damage)
    assert await sweeps(lab.store) == {IDS}
    assert lab.counted("damaged") == 2 * len(DAMAGED)
    [warning] = [record for record in caplog.records if record.name.endswith("checking")]
    assert (warning.levelname, warning.instance_id) == ("WARNING", "b")
    assert "backup" in warning.message

    # The SQL stores list by status, so they leave out a status that does not exist.
    assert await listings(lab.store) == {"afg" if damage == "status = 99" else IDS}
    assert sum((await lab.store.counts()).values()) >= len("afg")

    instance = restore(await lab.store.load("c", EVERYTHING))
    assert instance.damage, "the blob collector keeps the payloads of a damaged instance"
    assert instance.stalled
    assert instance.summary.stall_reason == pb.STATE_UNREADABLE
    await lab.store.commit(Write("c", instance.summary.fence, None))
    assert await sweeps(lab.store) == {IDS.replace("c", "")}


@cases(FENCE_DAMAGE)
async def test_a_write_to_a_row_with_a_damaged_version_says_what_to_do(lab, damage):
    lab.edit(damage)
    assert await sweeps(lab.store) == await listings(lab.store) == {IDS}
    instance = restore(await lab.store.load("c", EVERYTHING))
    assert instance.damage
    with pytest.raises(StoreUnavailable, match=r"'c'.*backup"):
        await lab.store.commit(Write("c", instance.summary.fence, None))


@cases(ORDER_DAMAGE)
async def test_a_row_that_cannot_be_a_cursor_is_reported_and_left_out(lab, damage):
    lab.edit(damage)
    assert await sweeps(lab.store) == {"afg"}
    assert lab.counted("damaged") >= len(DAMAGED)
    assert await listings(lab.store) <= {"afg", IDS}
    if "instance_id" not in damage:
        assert restore(await lab.store.load("c", EVERYTHING)).damage


@pytest.mark.parametrize("component", ["memory", "sqlite", "postgres", "redis"], indirect=True)
async def test_an_unreadable_header_is_reported_and_returned_as_it_is(lab, caplog):
    headers = {"b": UNREADABLE["newer format"], "c": UNREADABLE["header"]}
    for instance_id, fields in headers.items():
        await lab.store.commit(following(lab.writes[instance_id], **fields))
    assert await sweeps(lab.store) == await listings(lab.store) == {IDS}
    assert lab.counted("newer_format") == lab.counted("damaged") == 4

    lab.clock.now += WARNING_INTERVAL_SECONDS
    assert (await lab.store.load("c", ())).summary.header == headers["c"]["header"]
    newer, damaged = [record for record in caplog.records if record.name.endswith("checking")]
    assert (newer.instance_id, damaged.instance_id) == ("b", "c")
    assert "Upgrade this sidecar" in newer.message


@cases([("sqlite", "number = 'x'"), ("sqlite", "data = 7"), ("redis", "HSET x y")])
async def test_an_entry_of_the_wrong_type_damages_only_its_instance(lab, damage):
    lab.edit(damage, "c", table="entries")
    assert restore(await lab.store.load("c", EVERYTHING)).damage
    assert (await lab.store.load("d", EVERYTHING)).summary.status == Status.RUNNING


@cases([("sqlite", "task_id = 'x'"), ("postgres", r"host = '\xff'"), ("redis", "HSET [ 7")])
async def test_an_unreadable_claim_is_reported_and_ignored(lab, damage, caplog):
    damaged, intact = (Claim(ClaimKey("c", "e1", task, "host"), 5, False) for task in (1, 2))
    await lab.store.write_claims([] if "HSET" in damage else [damaged], [])
    lab.edit(damage, "c", table="claims")
    await lab.store.write_claims([intact], [])
    assert await lab.store.claims("c") == [intact]
    assert "unreadable claim" in caplog.text
