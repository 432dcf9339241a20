import asyncio
import sqlite3
import subprocess
import sys
from contextlib import asynccontextmanager, closing
from dataclasses import replace
from pathlib import Path

import pytest

from perdure.clock import SystemClock
from perdure.manifests import App, Configuration, Location, OffloadSettings, ResolvedComponent
from perdure_sidecar.payloads.opening import ComponentBlobStores, protect
from perdure_sidecar.payloads.protocol import BlobUnavailable
from perdure_sidecar.stores.memory import MemoryStore
from perdure_sidecar.stores.opening import open_store
from perdure_sidecar.stores.protocol import Query, StoreUnusable
from tests.support.servers import HOST, free_port

OLD, NEW = "ab" * 16, "cd" * 32
OFFLOAD = OffloadSettings("blobs", 1024, "p", None, 1 << 20, False, True, 60, 60)
PAYLOAD = b"\xff\x01" + b"private " * 1000


def component(kind, name="blobs", **metadata):
    return ResolvedComponent(name, kind, "v1", Location(Path(name)), metadata)


@asynccontextmanager
async def blob_stores_of(directory, *components, store=None, **broken):
    known = {each.name: each for each in components} | broken
    app = App(Configuration(), store, [], [], [], known)
    clock = SystemClock()
    blob_stores = ComponentBlobStores(
        app, data_dir=directory, namespace="shop", app_id="orders", clock=clock
    )
    try:
        yield blob_stores
    finally:
        await blob_stores.close()


def test_a_store_without_keys_is_left_alone_and_a_bad_key_is_never_ignored():
    store = MemoryStore()
    assert protect(store, None) is protect(store, component("state.redis")) is store
    for keys in {"primaryencryptionkey": ""}, {"secondaryencryptionkey": OLD}:
        with pytest.raises(StoreUnusable, match="cannot encrypt"):
            protect(store, component("state.redis", **keys))


async def test_the_encrypted_state_store_as_its_own_target_through_a_rotation(tmp_path):
    place = {"connectionstring": str(tmp_path / "state.db")}
    main = await open_store(
        "state.sqlite", place, data_dir=tmp_path, namespace="shop", app_id="orders"
    )

    def keyed(*keys):
        names = ("primaryencryptionkey", "secondaryencryptionkey")
        store = component("state.sqlite", **place, **dict(zip(names, keys, strict=False)))
        return blob_stores_of(tmp_path, store, store=store)

    async with keyed(OLD) as blob_stores:
        await blob_stores.check(OFFLOAD)
        await (await blob_stores.target("blobs")).put("p/a", PAYLOAD)
    assert await main.find(Query(), None, 10) == []
    await main.close()
    assert not any(b"private" in file.read_bytes() for file in tmp_path.iterdir())
    for keys in (), (NEW,):
        async with keyed(*keys) as blob_stores:
            with pytest.raises(BlobUnavailable, match="as secondaryEncryptionKey"):
                await (await blob_stores.target("blobs")).get("p/a")
    async with keyed(NEW, OLD) as blob_stores:
        assert await (await blob_stores.target("blobs")).get("p/a") == PAYLOAD


async def test_a_target_opens_once_and_again_after_a_failure(tmp_path):
    (obstacle := tmp_path / "data").touch()
    blobs = component("state.sqlite", connectionstring=str(obstacle / "blobs.db"))
    async with blob_stores_of(tmp_path, blobs) as blob_stores:
        with pytest.raises(StoreUnusable, match=r"cannot be offloaded to 'blobs'.*not a directory"):
            await blob_stores.check(OFFLOAD)
        with pytest.raises(BlobUnavailable, match="not a directory"):
            await blob_stores.target("blobs")
        obstacle.unlink()
        cancelled, *others = (asyncio.create_task(blob_stores.target("blobs")) for _ in range(3))
        await asyncio.sleep(0)
        cancelled.cancel()
        one, other = await asyncio.gather(*others)
        assert one is other
        await one.put("p/a", PAYLOAD)
        assert await one.get("p/a") == PAYLOAD
    with pytest.raises(BlobUnavailable, match="stopping"):
        await blob_stores.target("blobs")


async def test_a_target_that_is_down_does_not_stop_the_start(tmp_path, caplog):
    blobs = component("state.redis", redishost=f"{HOST}:{free_port()}", redismaxretries="0")
    async with blob_stores_of(tmp_path, blobs) as blob_stores:
        await blob_stores.check(OFFLOAD)
    assert "the offload target cannot be reached" in caplog.text


async def test_the_start_needs_the_key_and_fails_closed_without_one(tmp_path):
    blobs = component("bindings.localstorage", rootpath=str(tmp_path))
    vault = component("crypto.dapr.localstorage", "vault", path=str(tmp_path))
    store = component("state.redis", "state", primaryencryptionkey=NEW)
    with_key = replace(OFFLOAD, crypto=("vault", "key"))
    async with blob_stores_of(tmp_path, blobs, vault, store=store) as blob_stores:
        with pytest.raises(StoreUnusable, match="would be stored in plaintext"):
            await blob_stores.check(OFFLOAD)
        await blob_stores.check(replace(OFFLOAD, acknowledge_unencrypted=True))
        with pytest.raises(StoreUnusable, match="The key 'key' of the Component 'vault'"):
            await blob_stores.check(with_key)
        (tmp_path / "key").write_text(OLD)
        await blob_stores.check(with_key)


async def test_a_component_that_is_gone_or_broken_says_so_when_asked_for(tmp_path):
    vault = component("crypto.dapr.localstorage", "vault", path="keys")
    async with blob_stores_of(tmp_path, vault, old="old.yaml:7: no bucket. Add it.") as blob_stores:
        for name, told in ("old", "old.yaml:7"), ("gone", "Put it back"), ("vault", "of the type"):
            with pytest.raises(BlobUnavailable, match=told):
                await blob_stores.target(name)
        with pytest.raises(BlobUnavailable, match="Put it back"):
            await blob_stores.cipher("gone", "key")


def test_a_sidecar_imports_no_library_that_it_may_not_need():
    script = (
        "import sys, perdure_sidecar.process, perdure_sidecar.payloads.opening\n"
        "from perdure.manifests import Configuration\n"
        "from perdure_sidecar import tracing\n"
        "assert tracing.start(Configuration(), {}, None, app_id='a', namespace='n') is None\n"
        "print(*{'obstore', 'cryptography', 'opentelemetry'} & sys.modules.keys())"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == []


async def test_a_damaged_row_of_a_state_target_hides_no_other_blob(tmp_path, caplog):
    path = tmp_path / "blobs.db"
    async with blob_stores_of(tmp_path, component("state.sqlite", url=str(path))) as blob_stores:
        target = await blob_stores.target("blobs")
        for name in "abc":
            await target.put(f"p/{name}", PAYLOAD)
        with closing(sqlite3.connect(path)) as database, database:
            for key, change in ("a", "instance_id = 'p/a' || x'ff'"), ("b", "name = x'ff'"):
                database.execute(
                    f"UPDATE perdure_instances SET {change} WHERE instance_id = 'p/{key}'"
                )
        assert [blob.key async for blob in target.list("p/")] == ["p/b", "p/c"]
        assert await target.get("p/b") == PAYLOAD
    assert "It holds a payload" in caplog.text


async def test_a_bucket_takes_new_credentials_and_an_unused_component_any_change(s3, tmp_path):
    right = {key.lower(): value for key, value in s3.component_metadata().items()}
    expired = component(s3.kind, **right | {"secretkey": "expired"})
    async with blob_stores_of(tmp_path, expired) as blob_stores:
        with pytest.raises(BlobUnavailable):
            await (await blob_stores.target("blobs")).put("rotated/a", PAYLOAD)
        added = component("bindings.localstorage", "added", rootpath=str(tmp_path))
        assert blob_stores.take_unused({"added": added}) == {"blobs": expired}
        await blob_stores.renew(component(s3.kind, **right))
        for name in ("blobs", "added"):
            target = await blob_stores.target(name)
            await target.put("rotated/a", PAYLOAD)
            assert await target.get("rotated/a") == PAYLOAD
