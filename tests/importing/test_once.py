"""The import at a sidecar's start, which every replica asks for and one does."""

import asyncio
import logging
from dataclasses import replace
from random import Random

import pytest

from perdure.clock import SystemClock
from perdure.placement import ALL_SHARDS
from perdure.wire import state_pb2 as st
from perdure_sidecar.core import commands, imported
from perdure_sidecar.core.draft import Draft
from perdure_sidecar.core.records import Section
from perdure_sidecar.core.restore import restore
from perdure_sidecar.importing import once
from perdure_sidecar.importing.importer import Skipped
from perdure_sidecar.payloads.opening import protect
from perdure_sidecar.stores.forwarding import ForwardingStore
from perdure_sidecar.stores.memory import MemoryStore
from perdure_sidecar.stores.opening import open_store
from perdure_sidecar.stores.protocol import Query, StoreUnavailable, StoreUnusable
from perdure_sidecar.stores.rows import LATEST
from tests.compatibility.trees import program_of, released_tree
from tests.importing.dapr_stores import KINDS, key
from tests.importing.running import SHOP, run_import
from tests.support.hub import Hub
from tests.support.scale import sized
from tests.support.sidecar import Sidecar

on_sqlite = pytest.mark.parametrize("dapr", ["sqlite"], indirect=True)


@pytest.fixture(autouse=True)
def _quick(monkeypatch, caplog):
    monkeypatch.setattr(once, "HEARTBEAT_SECONDS", 0.01)
    caplog.set_level(logging.INFO, once.__name__)


@pytest.fixture
async def store(dapr, tmp_path):
    component = dapr.component()
    where = {"data_dir": tmp_path, "namespace": "default", "app_id": "shop"}
    store = await open_store(component.type, component.metadata, version=dapr.version, **where)
    yield store
    await store.close()


def replica(store, component, seed=0):
    return once.import_once(store, None, component, SHOP, SystemClock(), Random(seed))


async def count(store):
    return sum((await store.counts()).values())


class Interrupted(ForwardingStore):
    """Calls `interrupt` before the first copy of the instance `event`."""

    def __init__(self, store, interrupt):
        super().__init__(store)
        self._interrupts = [interrupt]

    async def commit(self, write):
        if write.instance_id == "event" and write.expected and self._interrupts:
            await self._interrupts.pop()()
        await super().commit(write)


async def test_one_replica_imports_and_the_mark_shows_nowhere(dapr, store, caplog):
    assert not await once.has_ended(store)

    async def ready(seed):
        await replica(store, dapr.component(), seed)
        return await count(store)

    assert await asyncio.gather(*map(ready, range(3))) == [25] * 3

    assert caplog.text.count("workflows from Dapr") == 1
    assert await once.has_ended(store)
    seen = [
        *await store.find(Query(), None, 99),
        *await store.newest(Query(), None, 99),
        *await store.due(ALL_SHARDS, LATEST - 1, None, 99),
        *await store.needing_worker(ALL_SHARDS, None, 99),
    ]
    assert once.MARK_ID not in {row.instance_id for row in seen}
    await replica(store, replace(dapr.component(), type="state.never-opened"))


@on_sqlite
async def test_another_takes_over_from_a_replica_that_is_silent(dapr, store, monkeypatch, caplog):
    monkeypatch.setattr(once, "TAKEOVER_SECONDS", 0.1)
    frozen, thawed = asyncio.Event(), asyncio.Event()

    class Freezing(ForwardingStore):
        async def commit(self, write):
            if write.instance_id == "event" and write.expected:
                frozen.set()
            if frozen.is_set():
                await thawed.wait()
            await super().commit(write)

    first = asyncio.create_task(replica(Freezing(store), dapr.component(), 1))
    await frozen.wait()
    await replica(store, dapr.component(), 2)
    assert await count(store) == 25
    mark = await store.load(once.MARK_ID, ())

    thawed.set()
    await first

    assert "another replica has taken over" in caplog.text
    assert await store.load(once.MARK_ID, ()) == mark


@on_sqlite
@pytest.mark.parametrize("trouble", ["outage", "change"])
async def test_it_waits_out_an_outage_or_a_source_that_changes(dapr, store, caplog, trouble):
    async def interrupt():
        if trouble == "outage":
            raise StoreUnavailable("It is down.")
        dapr.put({key("event", "metadata"): b"\x10\x03\x18\x01"})

    await replica(Interrupted(store, interrupt), dapr.component())

    assert "will be tried again" in caplog.text
    assert await count(store) == 25


@on_sqlite
async def test_an_unreadable_instance_is_logged_and_holds_nothing_up(dapr, store, caplog):
    dapr.put({key("event", "history-000000"): None})

    await replica(store, dapr.component())

    [error] = [record for record in caplog.records if record.levelname == "ERROR"]
    assert (error.instance_id, await count(store)) == ("event", 24)


@on_sqlite
async def test_a_store_that_dapr_never_used_has_nothing_to_import(dapr, store, caplog):
    await replica(store, dapr.component(tableName="absent"))

    assert "nothing to import" in caplog.text
    assert await once.has_ended(store)


async def test_an_app_without_a_state_store_is_refused():
    with pytest.raises(StoreUnusable, match="marked actorStateStore"):
        await replica(MemoryStore(), None)


@on_sqlite
async def test_the_records_of_a_newer_release_are_refused(dapr, store, monkeypatch):
    with monkeypatch.context() as newer:
        newer.setattr(imported, "FORMAT", 2)
        await replica(store, dapr.component())

    with pytest.raises(StoreUnusable, match="format 2"):
        await once.has_ended(store)
    _, problems = await run_import(dapr.component(), store)
    assert "Upgrade Perdure" in problems["event"]


@on_sqlite
async def test_the_records_outlive_the_encryption_key(dapr, store):
    await replica(protect(store, dapr.component(primaryEncryptionKey="ab" * 16)), dapr.component())
    rekeyed = protect(store, dapr.component(primaryEncryptionKey="cd" * 16))
    locked = restore(await rekeyed.load("completed", tuple(Section)))
    assert locked.damage
    draft = Draft("completed", locked, now=0, policy=SHOP, new_id=str)
    commands.apply(draft, st.Command(purge=st.Purge()))
    await rekeyed.commit(draft.seal()[1])

    tally, _ = await run_import(dapr.component(), rekeyed)

    assert await once.has_ended(rekeyed)
    assert (tally.skipped, await count(store)) == ({Skipped.EARLIER: 25}, 24)


@pytest.mark.parametrize("dapr", sized(usual=["redis"], full=KINDS[1:]), indirect=True)
async def test_the_first_release_keeps_the_records_and_shows_none(dapr, store, tmp_path):
    await replica(store, dapr.component())
    program, components = program_of(released_tree()), [dapr.manifest()]

    with (
        Sidecar(tmp_path, app_id="shop", components=components, program=program) as sidecar,
        Hub(sidecar.grpc_address) as hub,
    ):
        hub.purge("completed")
        assert len(hub.ids()) == 24
        assert sidecar.metric("unreadable_row_count") in (0, None)

    tally, _ = await run_import(dapr.component(), store)
    assert await once.has_ended(store)
    assert tally.skipped == {Skipped.EARLIER: 25}
