"""What every target promises."""

import asyncio
import random
import uuid

import pytest

from perdure.clock import SystemClock
from perdure.instants import SECOND
from perdure_sidecar.core.records import Write
from perdure_sidecar.payloads.protocol import BlobMissing, BlobUnavailable
from perdure_sidecar.payloads.targets import bucket, local, state
from perdure_sidecar.payloads.targets.opening import open_bucket
from perdure_sidecar.payloads.targets.state import StateTarget
from perdure_sidecar.stores.memory import MemoryStore
from perdure_sidecar.stores.opening import open_store
from perdure_sidecar.stores.protocol import Query
from tests.support.memory_target import MemoryTarget
from tests.support.servers import Redis

pytestmark = pytest.mark.xdist_group("blobs")

STORES = ["sqlite", "postgres", "redis"]
every_target = pytest.mark.parametrize("name", ["memory", "local", "s3", "azure", *STORES])


@pytest.fixture
async def open_scope(server, name, tmp_path):
    kind, metadata = {
        "sqlite": lambda: ("state.sqlite", {"connectionstring": str(tmp_path / "state.db")}),
        "postgres": lambda: ("state.postgresql", {"connectionstring": server.connection_string}),
        "redis": lambda: ("state.redis", {"redishost": server.address}),
    }.get(name, lambda: (None, {}))()
    namespace = uuid.uuid4().hex
    return lambda app_id: open_store(
        kind, metadata, data_dir=tmp_path, namespace=namespace, app_id=app_id
    )


@pytest.fixture
def server(request, name):
    return request.getfixturevalue(name) if name in ("s3", "azure", "postgres", "redis") else None


@pytest.fixture
async def target(name, server, open_scope, tmp_path):
    if name == "memory":
        opened = MemoryTarget(SystemClock())
    elif name == "local":
        opened = open_bucket("bindings.localstorage", {"rootpath": str(tmp_path / "new" / "root")})
    elif name in STORES:
        opened = StateTarget(await open_scope("app.payloads"), SystemClock())
    else:
        metadata = server.component_metadata() | {"decodeBase64": "true", "encodeBase64": "true"}
        opened = open_bucket(server.kind, {key.lower(): v for key, v in metadata.items()})
    yield opened
    await opened.close()


@pytest.fixture
def top():
    return f"{uuid.uuid4().hex}/"


async def keys(target, prefix):
    return sorted([blob.key async for blob in target.list(prefix)])


@every_target
async def test_bytes_come_back_as_they_were(target, top):
    for size in (0, 1, state.ENTRY_BYTES, state.ENTRY_BYTES + 1, 20 << 20):
        data = random.Random(size).randbytes(size)
        await target.put(f"{top}{size}", data)
        found = await target.get(f"{top}{size}")
        assert type(found) is bytes
        assert [len(found), found == data] == [size, True]
        assert await keys(target, top) == [f"{top}{size}"]
        await target.delete(f"{top}{size}")


@every_target
async def test_what_was_deleted_or_never_written_is_missing(target, top):
    assert await keys(target, top) == []
    await target.put(f"{top}a/kept", b"kept")
    await target.put(f"{top}a/gone", b"gone")
    await asyncio.gather(*(target.delete(f"{top}a/gone") for _ in range(3)))
    for key in ("a/gone", "b/never"):
        await target.delete(top + key)
        with pytest.raises(BlobMissing, match="NoSuchKey"):
            await target.get(top + key)
    assert await keys(target, top) == [f"{top}a/kept"]


@every_target
async def test_a_put_may_be_repeated_even_at_once(target, top):
    await asyncio.gather(*(target.put(f"{top}a", b"same") for _ in range(2)))
    await target.put(f"{top}a", b"same")
    assert await target.get(f"{top}a") == b"same"
    assert await keys(target, top) == [f"{top}a"]


@every_target
async def test_a_listing_holds_its_prefix_only_and_says_when(target, top):
    inside = [f"{top}a_b/{end}" for end in ("-", "x/y/z", "z.")]
    before = SystemClock().now()
    for key in [*inside, *(f"{top}{other}/x" for other in ("a", "a_b.", "a_b0", "aXb", "A_B"))]:
        await target.put(key, b"x")
    after = SystemClock().now()
    listed = sorted([blob async for blob in target.list(f"{top}a_b/")])
    assert [blob.key for blob in listed] == inside
    assert all(before - SECOND <= blob.written_at <= after + SECOND for blob in listed)


@every_target
async def test_deleting_while_listing_skips_nothing(target, top, monkeypatch):
    for module in (bucket, local, state):
        monkeypatch.setattr(module, "PAGE", 3)
    written, seen = [f"{top}{number % 2}/{number}" for number in range(9)], []
    await asyncio.gather(*(target.put(key, b"x") for key in written))
    async for blob in target.list(top):
        seen.append(blob.key)
        await target.delete(blob.key)
    assert sorted(seen) == sorted(written)
    assert await keys(target, top) == []


@every_target
async def test_the_longest_key_works_and_invalid_ones_are_refused(target, top):
    longest = (top + "/".join(letter * 250 for letter in "abcd"))[:900]
    await target.put(longest, b"x")
    assert await target.get(longest) == b"x"
    assert await keys(target, top) == [longest]
    for key in (
        "",
        "/a",
        "a/",
        "a//b",
        "../a",
        "a/./b",
        "a b",
        "é",
        "a\n",
        "a" * 251,
        longest + "d",
    ):
        for call in (target.put(key, b"x"), target.get(key), target.delete(key)):
            with pytest.raises(BlobUnavailable, match="not a valid blob key"):
                await call


@pytest.mark.parametrize("name", ["s3"])
async def test_s3_lists_past_its_page_of_a_thousand(target, server, top):
    written = [f"{top}{number:04}" for number in range(1010)]
    for start in range(0, len(written), 10):
        await asyncio.gather(*(target.put(key, b"") for key in written[start : start + 10]))
    assert await keys(target, top) == written == server.keys(top)


@pytest.mark.parametrize("name", STORES)
async def test_a_state_target_shares_a_database_with_the_workflows(open_scope):
    workflows = await open_scope("app")
    try:
        target = StateTarget(await open_scope("app.payloads"), SystemClock())
        await target.put("a/b", b"x")
        assert await target.get("a/b") == b"x"
        await target.close()
        assert list(await workflows.find(Query(), None, 10)) == []
    finally:
        await workflows.close()


async def test_a_state_target_refuses_a_newer_format():
    store = MemoryStore()
    target = StateTarget(store, SystemClock())
    await target.put("a", b"x")
    row = (await store.load("a", ())).summary
    await store.commit(Write("a", row.fence, row._replace(header=b"\x02")))
    with pytest.raises(BlobUnavailable, match="Upgrade Perdure"):
        await target.get("a")


async def test_a_stopped_state_store_is_unavailable_and_not_empty(tmp_path):
    with Redis(tmp_path) as server:
        metadata = {"redishost": server.address}
        store = await open_store(
            "state.redis", metadata, data_dir=tmp_path, namespace="default", app_id="app.payloads"
        )
    target = StateTarget(store, SystemClock())
    calls = (target.put("a/b", b""), target.get("a/b"), target.delete("a/b"), keys(target, "a/"))
    errors = await asyncio.gather(*calls, return_exceptions=True)
    await target.close()
    assert [type(error) for error in errors] == [BlobUnavailable] * 4
