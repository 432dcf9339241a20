import subprocess
import sys

import pytest

from perdure_sidecar.stores.memory import MemoryStore
from perdure_sidecar.stores.metadata import Metadata
from perdure_sidecar.stores.protocol import StoreUnusable


async def test_an_unknown_type_is_refused_naming_those_we_have(opened):
    with pytest.raises(StoreUnusable, match=r"state\.mongodb.*state\.sqlite, state\.postgresql"):
        await opened("state.mongodb")


async def test_an_unknown_version_is_refused(opened):
    with pytest.raises(StoreUnusable, match=r"no version 'v2'.* to v1\."):
        await opened("state.redis", version="v2")


@pytest.mark.parametrize(
    ("kind", "target"),
    [
        ("state.in-memory", ""),
        ("state.sqlite", ":memory:"),
        ("state.sqlite", "file::memory:?cache=shared"),
        ("state.sqlite", "file:name?mode=memory"),
    ],
)
async def test_a_store_in_memory_says_that_it_is_not_durable(opened, caplog, kind, target):
    first = await opened(kind, connectionString=target)
    assert isinstance(first, MemoryStore)
    assert "not durable" in caplog.text
    assert first.identity != (await opened(kind, connectionString=target)).identity


def test_no_driver_is_imported_before_it_is_needed():
    code = "import sys, perdure_sidecar.stores.opening; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"asyncpg", "redis", "sqlite3"} & set(loaded)


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("", 7), ("0", 7), ("-1", 7), ("15", 15), (" 1m30s ", 90), ("250ms", 0.25), ("1.5h", 5400)],
)
def test_durations(text, seconds):
    assert Metadata("x", {"timeout": text}).seconds("timeout", default=7) == seconds


@pytest.mark.parametrize("text", ["soon", "5 s", "-3s", "1d", "s"])
def test_a_bad_duration_is_refused(text):
    with pytest.raises(StoreUnusable, match="timeout is not a duration"):
        Metadata("x", {"timeout": text}).seconds("timeout", default=7)
