import asyncio
from types import SimpleNamespace
from unittest.mock import AsyncMock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from perdure_sidecar.core.records import Section, Status, Summary, Write
from perdure_sidecar.payloads.encryption import ERROR_LOG_INTERVAL, AesCipher, EncryptedStore
from perdure_sidecar.payloads.protocol import BlobCorrupt, BlobUnavailable
from perdure_sidecar.stores.memory import MemoryStore
from perdure_sidecar.stores.protocol import Store

OLD, NEW = bytes(range(16)), bytes(range(32))
HISTORY, INBOX = Section.HISTORY, Section.INBOX


def encrypted(store, *keys, clock=None):
    return EncryptedStore(store, AesCipher(*keys), clock or SimpleNamespace(monotonic=lambda: 0))


async def put(store, *entries, instance_id="a"):
    before = await store.load(instance_id, ())
    row = Summary(instance_id, "e", 1, "order", Status.RUNNING, None, None, 1, 1, False, None, b"")
    await store.commit(Write(instance_id, before and before.summary.fence, row, put=entries))


async def read(store, section=HISTORY, instance_id="a"):
    return list((await store.load(instance_id, [section])).entries[section].values())


@settings(derandomize=True, deadline=None, max_examples=50)
@given(st.sampled_from([OLD, bytes(24), NEW]), st.binary(), st.binary(), st.data())
def test_only_the_very_bytes_decrypt_and_only_in_their_context(key, plain, context, data):
    cipher = AesCipher(key)
    sealed = cipher.encrypt(plain, context)
    assert cipher.decrypt(sealed, context) == plain
    assert cipher.encrypt(plain, context) != sealed
    at = data.draw(st.integers(0, len(sealed) - 1))
    flipped = sealed[:at] + bytes([sealed[at] ^ 1]) + sealed[at + 1 :]
    for changed, where in (flipped, context), (sealed[:at], context), (sealed, context + b"x"):
        with pytest.raises((BlobCorrupt, BlobUnavailable)):
            cipher.decrypt(changed, where)


def test_another_key_and_a_newer_format_are_not_corruption():
    sealed = AesCipher(OLD).encrypt(b"x", b"")
    with pytest.raises(BlobUnavailable, match=f"key of id {sealed[2:10].hex()}"):
        AesCipher(NEW).decrypt(sealed, b"")
    with pytest.raises(BlobUnavailable, match=r"format 2.*Upgrade"):
        AesCipher(OLD).decrypt(b"\xff\x02" + sealed[2:], b"")


async def test_entries_stay_readable_from_plaintext_through_a_rotation():
    store = MemoryStore()
    await put(store, (HISTORY, 0, b"plain"))
    await put(encrypted(store, OLD), (HISTORY, 1, b"secret one"))
    await put(encrypted(store, NEW, OLD), (HISTORY, 2, b"secret two"))
    stored = await read(store)
    assert [entry[:2] for entry in stored] == [b"pl", b"\xff\x01", b"\xff\x01"]
    assert b"secret" not in b"".join(stored)
    for keys in (NEW, OLD), (OLD, NEW):
        assert await read(encrypted(store, *keys)) == [b"plain", b"secret one", b"secret two"]
    assert await read(encrypted(store, NEW)) == [b"plain", stored[1], b"secret two"]


@pytest.mark.parametrize("place", [("b", HISTORY, 0), ("a", INBOX, 0), ("a", HISTORY, 1)])
async def test_an_entry_that_was_moved_is_loaded_as_it_is_stored(place):
    instance_id, section, number = place
    await put(encrypted(source := MemoryStore(), NEW), (HISTORY, 0, b"secret"))
    [sealed] = await read(source)
    await put(store := MemoryStore(), (section, number, sealed), instance_id=instance_id)
    assert await read(encrypted(store, NEW), section, instance_id) == [sealed]


async def test_the_cause_is_logged_at_a_bounded_rate(caplog):
    await put(encrypted(store := MemoryStore(), OLD), *((HISTORY, n, b"secret") for n in range(5)))
    clock = SimpleNamespace(monotonic=lambda: 0)
    reader = encrypted(store, NEW, clock=clock)
    for now, lines in (0, 1), (1, 1), (ERROR_LOG_INTERVAL, 2):
        clock.monotonic = lambda now=now: now
        await read(reader)
        assert caplog.text.count("Put the earlier key back") == lines


async def test_other_tasks_run_during_a_large_write_and_read():
    store, turns = encrypted(MemoryStore(), NEW), 0
    for work in put(store, *((HISTORY, n, bytes(1 << 20)) for n in range(4))), read(store):
        task, before = asyncio.create_task(work), turns
        while not task.done():
            turns += 1
            await asyncio.sleep(0)
        assert turns - before >= 4
    assert task.result() == [bytes(1 << 20)] * 4


async def test_every_other_method_of_a_store_is_forwarded():
    store = encrypted(inner := AsyncMock(), NEW)
    assert store.identity is inner.identity
    for name in {name for name in vars(Store) if name[0] != "_"} - {"identity", "commit", "load"}:
        arguments = range(getattr(Store, name).__code__.co_argcount - 1)
        result = await getattr(store, name)(*arguments)
        getattr(inner, name).assert_awaited_once_with(*arguments)
        assert result is getattr(inner, name).return_value or name in ("close", "write_claims")


async def test_an_entry_of_format_1_keeps_opening():
    stored = bytes.fromhex(
        "ff010bc58828dab1c5c3e6b6d00f9c6f3c73b7dc09723aaed772403c"
        "b5841c87c91fa07b1759c4bcae3a92c07db6f2"
    )
    await put(store := MemoryStore(), (INBOX, 7, stored), instance_id="w")
    assert await read(encrypted(store, NEW), INBOX, "w") == [b"as stored"]
